"""Benchmarks of large fleets, groups and models."""
