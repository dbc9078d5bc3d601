"""The trainer's end of a weight update."""
