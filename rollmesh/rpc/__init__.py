"""The gRPC layer that all services share: servers, channels, retries, limits and credentials."""
