"""Benchmarks of learning, and of the checks and rewards that it relies on."""
