"""The `sglang` engine: an SGLang server, driven over HTTP."""
