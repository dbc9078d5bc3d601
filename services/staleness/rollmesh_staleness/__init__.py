"""The staleness service: it grants capacity tokens, forms batches and owns the version."""
