"""Rows of a JSON-lines file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmesh.config.data_keys import RowFormat
from rollmesh.data.text import read_text
from rollmesh.errors import InputError
from rollmesh.jsontext import parse_json

Messages = list[dict[str, Any]]

_OTHER_FORMATS = {".parquet", ".csv", ".tsv", ".gz", ".arrow", ".xlsx", ".zip"}


@dataclass(frozen=True, slots=True)
class Row:
    prompt: str | Messages
    label: Any
    metadata: dict[str, Any]
    path: Path
    line: int

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


def read_rows(path: Path, row_format: RowFormat) -> Iterator[Row]:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path}: only JSON lines can be read: one JSON object on each line")
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        # Joined files leave a byte-order mark at the start of a later line.
        if text := text.lstrip("\ufeff").strip():
            try:
                yield Row(*_split_columns(_parse_object(text), row_format), path, line)
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from None


def _parse_object(text: str) -> dict[str, Any]:
    if not text.startswith("{"):
        raise ValueError('each line must be one JSON object, such as {"prompt": …, "label": …}')
    try:
        columns: dict[str, Any] = parse_json(text)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    return columns


def _split_columns(
    columns: dict[str, Any], row_format: RowFormat
) -> tuple[str | Messages, Any, dict[str, Any]]:
    prompt_key, label_key = row_format.prompt_key, row_format.label_key
    prompt = _look_up(columns, prompt_key, "prompt_key")
    label = _look_up(columns, label_key, "label_key") if label_key else None
    _check_prompt(prompt, prompt_key)
    metadata = {key: value for key, value in columns.items() if key not in (prompt_key, label_key)}
    return prompt, label, metadata


def _look_up(columns: dict[str, Any], key: str, setting: str) -> Any:
    if key in columns:
        return columns[key]
    value: Any = columns
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            present = ", ".join(map(repr, value if isinstance(value, dict) else columns))
            no_labels = ', or to "" if there are no labels' if setting == "label_key" else ""
            raise ValueError(
                f"no key {key!r}; the keys there are {present or 'none'}. "
                f"Set data.{setting} to one of them{no_labels}"
            )
        value = value[part]
    return value


def _check_prompt(prompt: Any, key: str) -> None:
    if not isinstance(prompt, str | list):
        raise ValueError(f"{key!r} must be a string or a list of messages; got {prompt!r:.60}")
    if not prompt:
        raise ValueError(f"{key!r} is empty")
    for message in prompt if isinstance(prompt, list) else ():
        has_role = isinstance(message, dict) and isinstance(message.get("role"), str)
        if not (has_role and message["role"] and message.keys() & {"content", "tool_calls"}):
            raise ValueError(
                f'each message in {key!r} needs a "role" and a "content"; got {message!r:.60}'
            )
