"""Benchmarks of faults and long runs."""
