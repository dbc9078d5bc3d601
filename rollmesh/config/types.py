"""Types that keys of several tables have."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field

from rollmesh.errors import InputError

Count = Annotated[int, Field(ge=1, lt=2**31)]
Natural = Annotated[int, Field(ge=0, lt=2**31)]
Ranks = Annotated[int, Field(ge=1, le=2**16)]
Text = Annotated[str, Field(min_length=1)]
Paths = Text | Annotated[tuple[Text, ...], Field(min_length=1)]


def check_url(key: str, url: str, key_variable: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc:
        raise InputError(f"{key} must be like http://host:30000; its key goes in {key_variable}")
