"""The `megatron` backend, on Megatron-Core."""
