"""JSON lines, and the shapes in which a JSON file holds a table."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from rollmesh.data.example import Columns, ColumnSpec, FileRow, place_of
from rollmesh.data.readers.encoding import open_text
from rollmesh.errors import InputError
from rollmesh.limits import MAX_JSON_DEPTH, MIB
from rollmesh.utils.json import parse_json

# Joined files leave a byte-order mark at the start of a later line.
_BLANK = " \t\n\xa0\ufeff\x1a"
_NEXT_VALUE = re.compile(f"[^,{_BLANK}]")
_decode = msgspec.json.Decoder().decode


def read_json(path: Path, spec: ColumnSpec) -> Iterator[FileRow]:
    """The rows of a JSON or JSON-lines file."""
    with open_text(path) as stream:
        first_line = stream.read(MIB).lstrip(_BLANK).partition("\n")[0].rstrip(_BLANK)
    by_line = first_line.startswith("{") and first_line.endswith("}")
    with open_text(path) as stream:
        records = _lines(stream, path) if by_line else _values(stream, path)
        first = list(islice(records, 2))
        if len(first) == 1 and (table := _table_in(first[0][1], spec, path)) is not None:
            yield from ((-number, columns) for number, columns in enumerate(table, start=1))
        else:
            yield from chain(first, records)


def _lines(stream: TextIO, path: Path) -> Iterator[FileRow]:
    for line, text in enumerate(stream, start=1):
        if text := text.strip(_BLANK):
            yield line, _parse_row(text, path, line)


def _values(stream: TextIO, path: Path) -> Iterator[FileRow]:
    """The objects of an array, or objects that follow one another, without holding the file."""
    find_end = json.JSONDecoder().raw_decode
    text, at, line, last_line, count, in_array = "", 0, 1, 0, 0, False
    while True:
        found = _NEXT_VALUE.search(text, at)
        start = found.start() if found else len(text)
        line, at = line + text.count("\n", at, start), start
        if found and found[0] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            end = find_end(text, at)[1]
        except RecursionError:
            end = len(text)
        except json.JSONDecodeError as error:
            # Reading as much again keeps the work on one huge value linear.
            if more := stream.read(max(MIB, len(text) - at)):
                text, at = text[at:] + more, 0
                continue
            if not (found or in_array):
                return
            cause = error.msg.removesuffix(" at") if found else "the file ends inside an array"
            if rest := text[error.pos : error.pos + 20].partition("\n")[0]:
                cause += f" at {rest!r}"
            line += text.count("\n", at, min(error.pos, len(text.rstrip())))
            row = f" (row {count + 1})" if line == last_line else ""
            raise InputError(f"{path}, line {line}{row}: not valid JSON: {cause}") from None
        count += 1
        position, last_line = -count if line == last_line else line, line
        yield position, _parse_row(text[at:end], path, position)
        line, at = line + text.count("\n", at, end), end


def _parse_row(text: str, path: Path, position: int) -> Columns:
    try:
        columns = _decode(text)
        may_nest_deeply = ("[" in text or text.rfind("{") > 0) and (
            text.count("{") + text.count("[") > MAX_JSON_DEPTH
        )
        if type(columns) is dict and not may_nest_deeply:
            return columns
    except (ValueError, RecursionError):
        pass  # The slower parser below explains the fault.
    place = place_of(path, position)
    if not text.startswith("{"):
        raise InputError(
            f'{place}: each row must be one JSON object, such as {{"prompt": …, "label": …}}'
        )
    try:
        checked: Columns = parse_json(text)
    except ValueError as error:
        raise InputError(f"{place}: not valid JSON: {error}") from None
    return checked


def _table_in(whole: Columns, spec: ColumnSpec, path: Path) -> list[Columns] | None:
    """The rows in a file's only object, or None if that object is itself a row."""
    prompts = [value for name, value in whole.items() if spec.holds_prompt(name)]
    if prompts:
        return _from_columns(whole, prompts[0])
    names, data = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and _all_are(list, data) and {*map(len, data or ())} == {len(names)}:
        return [dict(zip(map(str, names), cells, strict=True)) for cells in data or ()]
    lists = [name for name, value in whole.items() if _all_are(dict, value)]
    # A lone row under another prompt key has a list of objects too: its messages.
    lists = [name for name in lists if "role" not in whole[name][0]]
    if len(lists) > 1:
        raise InputError(
            f"{path}: it has several lists of rows ({', '.join(map(repr, lists))}); "
            "save each in a file of its own"
        )
    if lists:
        return list(whole[lists[0]])
    by_id = list(whole.values())
    return by_id if _all_are(dict, by_id) and any(map(spec.holds_prompt, by_id[0])) else None


def _from_columns(whole: Columns, prompts: Any) -> list[Columns] | None:
    """A list for each column, or an object by row number, as pandas writes by default."""
    columns = list(whole.values())
    is_listed = _all_are(str, prompts) or _all_are(list, prompts)
    if is_listed and _all_are(list, columns) and len({*map(len, columns)}) == 1:
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if _all_are(dict, columns) and prompts and all(map(str.isdigit, prompts)):
        return [{name: cells.get(row) for name, cells in whole.items()} for row in prompts]
    return None


def _all_are(kind: type, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(i, kind) for i in items)
