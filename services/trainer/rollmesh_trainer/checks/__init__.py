"""The checks that a run makes of itself at every step."""
