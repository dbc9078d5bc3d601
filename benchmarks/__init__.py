"""Measurements that take too long for the test suite. docs/design/benchmarks.md has the results."""
