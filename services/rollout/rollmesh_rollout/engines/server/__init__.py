"""What every engine that is an HTTP server needs."""
