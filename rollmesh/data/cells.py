"""Text that stands for a list or an object, as scripts write one into a cell."""

import ast
import json
from contextlib import suppress
from typing import Any

from rollmesh.jsontext import parse_json


def structure(cell: str) -> Any:
    """The value of JSON, or of the Python literal that pandas writes. Other text stays text."""
    with suppress(ValueError):
        return parse_json(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parse_json(json.dumps(ast.literal_eval(cell.strip())))
    return cell


def without_nulls(value: Any) -> Any:
    """The value without its null keys: a table gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
