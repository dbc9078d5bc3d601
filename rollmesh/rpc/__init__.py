"""How every server and channel of the mesh is built."""
