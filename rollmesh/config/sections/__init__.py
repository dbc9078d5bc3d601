"""The tables of a config file, one module for each."""
