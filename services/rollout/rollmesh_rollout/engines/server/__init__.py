"""What every engine that is an HTTP server needs. One adds only a `ServerKind` (see `base`)."""
