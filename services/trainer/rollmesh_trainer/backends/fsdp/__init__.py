"""The `fsdp` backend: a transformers model, sharded by FSDP2."""
