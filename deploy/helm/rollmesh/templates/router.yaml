apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rollmesh.metadata" (list . "router") | nindent 2 }}
spec:
  # A worker registers with one router, so two would each know a part of the fleet.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "rollmesh.labels" (list . "router") | nindent 6 }}
  template: {{- include "rollmesh.pod" (dict "root" . "service" "router" "args" list) | nindent 4 }}
