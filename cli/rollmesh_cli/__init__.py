"""The `rollmesh` command, and the supervisor that starts a local mesh."""
