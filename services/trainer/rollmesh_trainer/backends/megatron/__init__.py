"""The `megatron` back end, on Megatron-Core."""
