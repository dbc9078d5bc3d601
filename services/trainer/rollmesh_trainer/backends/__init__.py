"""The training backends."""
