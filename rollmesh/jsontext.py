"""JSON text from files and requests."""

import json
import math
from typing import Any

from rollmesh.errors import InvalidArgument
from rollmesh.limits import MAX_JSON_DEPTH


def parse_json(text: str | bytes) -> Any:
    """Parse a value that can be written again as standard JSON in UTF-8, or raise ValueError."""
    too_deep = ValueError(f"it nests more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at column {error.colno}") from None

    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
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


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is half of a surrogate pair") from None


def json_field(text: str, field: str) -> Any:
    """The value of a request's `*_json` field. An empty field is null."""
    try:
        return parse_json(text) if text else None
    except ValueError as error:
        raise InvalidArgument(f"{field} is not valid JSON: {error}") from None


def json_object_field(text: str, field: str) -> dict[str, Any]:
    value = json_field(text or "{}", field)
    if not isinstance(value, dict):
        raise InvalidArgument(f"{field} must be a JSON object")
    return value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
