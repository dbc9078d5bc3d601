"""The trainer: it journals groups, takes steps, serves weights and writes the run's folder."""
