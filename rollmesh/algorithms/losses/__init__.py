"""The built-in policy losses, one in each file. `../registry.py` names them."""
