apiVersion: v2
name: rollmesh
description: One rollmesh run, asynchronous reinforcement learning for a language model
type: application
version: 0.1.0
appVersion: 0.1.0
# For the label that tells the trainer's first node from the others.
kubeVersion: ">=1.28.0-0"
