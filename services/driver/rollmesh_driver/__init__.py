"""The driver: it turns capacity tokens into requests, and runs evaluations."""
