"""The router: it picks a worker, retries on another and reports the fleet."""
