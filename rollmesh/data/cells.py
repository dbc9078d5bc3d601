"""Text that stands for a list or an object, as scripts write one into a cell."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from rollmesh.utils.json import parse_json

_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](\w+)["']\s*:""")
# Only the escapes that Python and JSON write: "\frac" in a label was typed, and stays as it is.
_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U[0-9a-f]{8})"""
_STRING = re.compile(rf"""'(?:[^'\\\n]|{_ESCAPE})*+'|"(?:[^"\\\n]|{_ESCAPE})*+\"""")
# numpy, and so pandas after reading Parquet, puts no commas between the items.
_STRINGS = re.compile(rf"\s*\[\s*(?:(?:{_STRING.pattern})(?:\s*,\s*|\s+|(?=\])))++\]\s*")


def parse_cell(cell: str) -> Any:
    """The value of JSON, or of the Python literal that pandas writes. Other text stays text."""
    with suppress(ValueError):
        return parse_json(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parse_json(json.dumps(ast.literal_eval(cell.strip())))
    return cell


def messages_in(prompt: str) -> Any:
    """The message list that a prompt spells out, or else the prompt."""
    if not (start := _OBJECTS.match(prompt)):
        return prompt
    value = parse_cell(prompt)
    if isinstance(value, list):
        first = value[0]
        is_chat = "role" in first or start[1] == "content" or first.keys() == {"from", "value"}
        return value if is_chat else prompt
    # A question about such a list goes on after it.
    goes_on = "}]" in "".join(prompt.split()) and not prompt.rstrip().endswith("]")
    if start[1] in ("role", "content") and not goes_on:
        raise ValueError(f"the prompt starts as a message list, but is no valid JSON: {prompt:.60}")
    return prompt


def strings_in(label: str) -> str | list[str]:
    """The list of quoted strings that a label spells out. The interval `[1, 2]` stays text."""
    if not _STRINGS.fullmatch(label):
        return label
    items = parse_cell(f"[{','.join(_STRING.findall(label))}]")
    return items if isinstance(items, list) else label


def is_empty(value: Any) -> bool:
    """Whether it is null, blank text, or a list or an object of nothing else."""
    if isinstance(value, str):
        return not value.strip().strip("\u200b\u200c\u200d\u2060\ufeff \t\n")
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None


def without_nulls(value: Any) -> Any:
    """The value without its null keys: a table gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
