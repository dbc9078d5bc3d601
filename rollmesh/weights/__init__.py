"""Weight versions: manifests, buffers, deltas and streams. Only `broadcast` imports torch."""
