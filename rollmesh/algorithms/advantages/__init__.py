"""The built-in advantage estimators, one in each file. `../registry.py` names them."""
