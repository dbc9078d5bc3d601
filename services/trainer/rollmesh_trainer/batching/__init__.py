"""From a step's groups to tensors: samples become sequences, and those fill micro-batches."""
