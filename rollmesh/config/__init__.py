"""The config file: its schema, overrides and validation."""
