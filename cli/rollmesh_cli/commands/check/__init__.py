"""`rollmesh check`."""
