"""Checks that a job can be trained, made before its first step."""
