"""From samples to the micro-batches of each rank."""
