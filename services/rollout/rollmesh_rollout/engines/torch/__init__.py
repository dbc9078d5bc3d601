"""The engine for transformers causal models, on a CPU or a GPU."""
