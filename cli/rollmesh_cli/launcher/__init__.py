"""Starting and supervising the services of a local mesh."""
