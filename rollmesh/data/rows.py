"""A row, and how it is made from the columns that a file holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from rollmesh.data.cells import structure, without_nulls
from rollmesh.errors import InputError
from rollmesh.jsontext import parse_json

Messages = list[dict[str, Any]]
Columns = dict[str, Any]
# A position and its columns. A positive position is a line. A negative one counts rows, where
# a file has no lines or has many rows on one.
Record = tuple[int, Columns]

TEMPLATE_KWARGS_KEY = "chat_template_kwargs"


def place_of(file: object, position: int) -> str:
    return f"{file}, line {position}" if position > 0 else f"{file}, row {-position}"


def fold(name: str) -> str:
    """A column's name without what people vary when they type it."""
    return name.strip().casefold()


@dataclass(frozen=True)
class Wanted:
    """The columns to look for. Of each tuple, a file uses the first that it has."""

    prompt_keys: tuple[str, ...]
    # Among these, "" stands for no label.
    label_keys: tuple[str, ...]
    tools_key: str
    # Where the keys are set, for messages.
    table: str = "data"

    def holds_prompt(self, column: str) -> bool:
        return _is_or_holds(column, self.prompt_keys)

    def holds_label(self, column: str) -> bool:
        return _is_or_holds(column, self.label_keys)


@dataclass(frozen=True)
class Origin:
    """What the rows of one file have in common."""

    file: str
    source: str
    prompt_column: str
    label_column: str


class Row(msgspec.Struct, gc=False):
    prompt: str | Messages
    label: Any
    metadata: Columns
    origin: Origin
    position: int

    @property
    def place(self) -> str:
        return place_of(self.origin.file, self.position)

    @property
    def prompt_column(self) -> str:
        return self.origin.prompt_column

    @property
    def label_column(self) -> str:
        """Empty if the rows have no label."""
        return self.origin.label_column

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """What the row itself sets for the chat template. The column also stays in `metadata`."""
        cell = self.metadata.get(TEMPLATE_KWARGS_KEY)
        return {} if cell is None else _template_kwargs(cell)


def make_rows(records: Iterable[Record], wanted: Wanted, file: str, source: str) -> Iterator[Row]:
    origin = None
    for position, columns in records:
        try:
            if origin is None:
                prompt_key = _choose(columns, wanted.prompt_keys)
                label_key = _choose(columns, wanted.label_keys)
                origin = Origin(file, source, prompt_key, label_key)
            if prompt_key in columns and label_key in columns and prompt_key != label_key:
                prompt, label = columns.pop(prompt_key), columns.pop(label_key)
            else:
                prompt, label = _take(columns, prompt_key, label_key, wanted.table)
            if not (type(prompt) is str and prompt):
                _check_messages(prompt, prompt_key)
            if TEMPLATE_KWARGS_KEY in columns:
                _template_kwargs(columns[TEMPLATE_KWARGS_KEY])
        except ValueError as error:
            raise InputError(f"{place_of(file, position)}: {error}") from None
        yield Row(prompt, label, columns, origin, position)


def tools_of(row: Row, tools_key: str) -> list[dict[str, Any]] | None:
    """The row's tool schemas. A column of that name with anything else in it is only metadata."""
    tools = row.metadata.get(tools_key)
    if isinstance(tools, str) and "".join(tools[:40].split()).startswith("[{"):
        try:
            tools = parse_json(tools)
        except ValueError as error:
            raise InputError(f"{row.place}: {tools_key!r} is not valid JSON: {error}") from None
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
        return tools
    return None


def _template_kwargs(cell: Any) -> dict[str, Any]:
    if isinstance(cell, str):
        cell = structure(cell) if cell.strip() else None
    if not (cell is None or isinstance(cell, dict)):
        raise ValueError(
            f'{TEMPLATE_KWARGS_KEY!r} must be an object, such as {{"enable_thinking": false}}; '
            f"got {cell!r:.60}"
        )
    return without_nulls(cell) or {}


def _is_or_holds(column: str, keys: tuple[str, ...]) -> bool:
    return any(fold(column) in (fold(key), fold(key.partition(".")[0])) for key in keys if key)


def _choose(columns: Columns, keys: tuple[str, ...]) -> str:
    """With none of them there, the first, for the message to name."""
    for key in keys:
        if not key or _spelling(columns, key) or _spelling(columns, key.partition(".")[0]):
            return key
    return keys[0]


def _take(columns: Columns, prompt_key: str, label_key: str, table: str) -> tuple[Any, Any]:
    """Removes the two from `columns`, unless they lie inside another column."""
    prompt, prompt_name = _look_up(columns, prompt_key, table, "prompt_key")
    label, label_name = (
        _look_up(columns, label_key, table, "label_key") if label_key else (None, None)
    )
    for name in (prompt_name, label_name):
        if name is not None:
            columns.pop(name, None)
    return prompt, label


def _look_up(columns: Columns, key: str, table: str, setting: str) -> tuple[Any, str | None]:
    """The value, and its column's name if it is a whole column."""
    if key in columns:
        return columns[key], key
    parts = key.split(".")
    if parts[0] not in columns and (name := _spelling(columns, key)):
        return columns[name], name
    value: Any = columns
    for part in parts:
        if not isinstance(value, dict) or not (name := _spelling(value, part)):
            present = ", ".join(map(repr, value if isinstance(value, dict) else columns))
            no_labels = ', or to "" if there are no labels' if setting == "label_key" else ""
            raise ValueError(
                f"no key {key!r}; the keys there are {present or 'none'}. "
                f"Set {table}.{setting} to one of them{no_labels}"
            )
        value = value[name]
    return value, None


def _spelling(columns: Columns, key: str) -> str | None:
    if key in columns:
        return key
    alike = [name for name in columns if fold(name) == fold(key)]
    if len(alike) > 1:
        raise ValueError(f"both {alike[0]!r} and {alike[1]!r} could be the key {key!r}")
    return alike[0] if alike else None


def _check_messages(prompt: Any, key: str) -> None:
    if prompt is None or prompt in ("", []):
        raise ValueError(f"{key!r} is empty")
    if not isinstance(prompt, list):
        raise ValueError(f"{key!r} must be a string or a list of messages; got {prompt!r:.60}")
    for message in prompt:
        role = message.get("role") if isinstance(message, dict) else None
        if not (
            isinstance(role, str) and role and ("content" in message or "tool_calls" in message)
        ):
            raise ValueError(
                f'each message in {key!r} needs a "role" and a "content"; got {message!r:.60}'
            )
