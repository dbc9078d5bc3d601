"""What every service reports about itself: logs and Prometheus metrics."""
