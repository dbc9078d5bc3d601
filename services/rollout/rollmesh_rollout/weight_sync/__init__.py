"""The worker's end of a weight update."""
