"""The `torch` engine: transformers causal models inside the worker, on a CPU or a GPU."""
