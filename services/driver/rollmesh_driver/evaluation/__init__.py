"""Evaluations: sampling on held weights, scoring, and reporting the result."""
