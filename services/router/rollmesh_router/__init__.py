"""The router: it sends each request to a rollout worker, and retries on another if need be."""
