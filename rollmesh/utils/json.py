"""Strict, bounded JSON parsing for files and requests."""

import json
import math
import re
from typing import Any

from rollmesh.errors import InvalidArgument
from rollmesh.limits import MAX_JSON_DEPTH, MAX_JSON_VALUES

# The closing quote is optional, so that a search never starts again inside a string.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def parse_json(text: str | bytes, max_depth: int = MAX_JSON_DEPTH) -> Any:
    """Parse a value that can be written again as standard JSON in UTF-8, or raise ValueError."""
    too_deep = ValueError(f"it nests more than {max_depth} levels deep")
    if len(text) > MAX_JSON_VALUES:
        require_few_values(text if isinstance(text, str) else text.decode(errors="replace"))
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at column {error.colno}") from None

    level = [value]
    for _ in range(max_depth + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
            elif isinstance(item, float) and not math.isfinite(item):
                raise ValueError(f"{json.dumps(item)} is not a JSON number; write null")
            elif isinstance(item, str) and not item.isascii():
                _require_unicode(item)
        if not below:
            return value
        level = below
    raise too_deep


def require_few_values(text: str) -> None:
    """Reject a text with too many values. Parsing it takes 30 times its size, and holds the GIL."""

    def has_too_many(part: str) -> bool:
        return sum(map(part.count, ",[{")) > MAX_JSON_VALUES

    if has_too_many(text) and has_too_many(_STRING.sub("", text, MAX_JSON_VALUES)):
        raise ValueError(f"it has more than {MAX_JSON_VALUES} values")


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is half of a surrogate pair") from None


def json_field(text: str, field: str) -> Any:
    """Parse a request's `*_json` field, or raise `InvalidArgument`. An empty field is null."""
    try:
        return parse_json(text) if text else None
    except ValueError as error:
        raise InvalidArgument(f"{field} is not valid JSON: {error}") from None


def json_object_field(text: str, field: str) -> dict[str, Any]:
    """Like `json_field`, for a field that must be an object. An empty field is `{}`."""
    value = json_field(text or "{}", field)
    if not isinstance(value, dict):
        raise InvalidArgument(f"{field} must be a JSON object")
    return value


def to_json(value: Any) -> str:
    """Serialize as standard JSON, without escaping non-ASCII text."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
