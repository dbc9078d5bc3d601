"""Checkpoints, exported models and recovery."""
