"""Finds images, video and audio in columns. The model is shown text alone, so they are refused."""

import re
from typing import Any

from rollmesh.data.cells import is_empty, parse_cell

_KINDS = "image|img|video|audio"
_COLUMN = re.compile(
    rf"(?P<sure>({_KINDS})s|pixel_values|multi_?modal_(data|inputs?))"
    rf"|(decoded_|input_)?({_KINDS})s?(_?\d+|_(url|path|file|filename|bytes|base64|data)s?)?"
)
_PLACEHOLDER = re.compile(rf"<\|?({_KINDS}|vision)[\w ]*\|?>")
_FILE = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a)\b"
    r"|^(https?://|data:|b['\"]|<PIL|[\w+/]{80})",
    re.IGNORECASE,
)


def may_hold_media(column: str) -> bool:
    """Whether a column's name suggests images, video or audio."""
    return bool(_COLUMN.fullmatch(column.strip().casefold()))


def refuse_media_cell(column: str, cell: Any, prompt: Any) -> None:
    """Raise ValueError if the cell holds media, and not a count or a container's image name."""
    if isinstance(cell, str) and cell.startswith(("[", "{", "None", "null")):
        cell = parse_cell(cell)
    if is_empty(cell) or isinstance(cell, int | float):
        return
    name = _COLUMN.fullmatch(column.strip().casefold())
    is_sure = not isinstance(cell, str) or (name and name["sure"] and not cell.isdigit())
    if is_sure or _FILE.search(cell) or _PLACEHOLDER.search(str(prompt)):
        raise ValueError(
            f"the column {column!r} holds images, video or audio, but the model is shown text "
            "alone. If the prompts do not need them, remove or rename the column"
        )
