"""The `sglang` engine: SGLang's command line and wire format, for `engines.server`."""
