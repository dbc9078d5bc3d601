"""CSV and TSV as spreadsheets and scripts save them. A cell is text, so `007` stays as typed."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rollmesh.data.cells import structure
from rollmesh.data.rows import Record, Wanted, fold
from rollmesh.data.text import open_text
from rollmesh.errors import InputError
from rollmesh.limits import MAX_REQUEST_BYTES

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# The columns in which slime and verl keep an object.
_OBJECT_COLUMNS = ("metadata", "extra_info", "reward_model")


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        names = [cell.strip() for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names


def read_csv(path: Path, wanted: Wanted, usual_delimiter: str | None) -> Iterator[Record]:
    """`usual_delimiter` is that of the file's ending. Without one, it may be no table at all."""
    csv.field_size_limit(MAX_REQUEST_BYTES)
    header = _find_header(path, wanted, usual_delimiter)
    if header is None:
        return
    known = {fold(name): name for name in (*_OBJECT_COLUMNS, "data_source", wanted.tools_key)}
    names, width = [known.get(fold(name), name) for name in header.names], len(header.names)
    typed = header.names
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"{path}, line {header.line}: two columns have the name {name!r}")
    parsers = [(name, parse) for name in names if (parse := _parser(name, wanted))]
    is_padded = all(cell.startswith(" ") for cell in header.cells[1:width]) and width > 1
    with open_text(path) as stream:
        lines = islice(stream, header.line, None)
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True
        )
        line = header.line + 1
        try:
            for cells in reader:
                if len(cells) != width and "".join(cells).strip():
                    cells = _fitted(cells, header, wanted)
                # Joined files repeat their header.
                if "".join(cells).strip(" \t\xa0\x1a") and not (
                    typed[0] in cells[0] and [cell.strip(" \ufeff") for cell in cells] == typed
                ):
                    columns: dict[str, Any] = dict(zip(names, cells, strict=True))
                    # A column without a name is a margin, or the row numbers that pandas adds.
                    columns.pop("", None)
                    for name, parse in parsers:
                        columns[name] = parse(columns[name])
                    yield line, columns
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quote is unclosed or misplaced ({error}); "
                'put the cell in quotes, and write each quote inside it as ""'
            ) from None
        except UnicodeDecodeError:
            raise
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None


def _find_header(path: Path, wanted: Wanted, usual_delimiter: str | None) -> _Header | None:
    """The first line that names the wanted columns. That also settles the delimiter."""
    with open_text(path) as stream:
        lines = list(islice(stream, _HEADER_WITHIN_LINES))
    candidates = [
        _Header(number, delimiter, next(csv.reader([text], delimiter=delimiter)))
        for number, text in enumerate(lines, start=1)
        for delimiter in dict.fromkeys((usual_delimiter or "") + _DELIMITERS)
    ]
    candidates = [header for header in candidates if header.names]

    def keys_found(header: _Header) -> int:
        names = [name.strip('"') for name in header.names]
        return 2 * any(map(wanted.holds_prompt, names)) + any(map(wanted.holds_label, names))

    best = max(candidates, key=keys_found, default=None)
    if best is None:
        return None
    if not keys_found(best):
        if usual_delimiter is None:
            raise InputError(
                f"{path}: unknown format; the file is not JSON, Parquet or Arrow, and has no CSV "
                f"header that names {wanted.prompt_keys[0]!r}. Convert it to one of these, or if "
                f"it is a table, set {wanted.table}.prompt_key to its column of prompts"
            )
        # Only the message about the missing key is left to get right: skip titles.
        return next((header for header in candidates if sum(map(bool, header.names)) > 1), best)
    cells = [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in best.cells]
    return _Header(best.line, best.delimiter, cells)


def _fitted(cells: list[str], header: _Header, wanted: Wanted) -> list[str]:
    """Programs add empty cells at a row's end, or leave them out. Anything else is a fault."""
    names = header.names
    absent = names[len(cells) :]
    if "".join(cells[len(names) :]).strip() or any(
        wanted.holds_prompt(name) or wanted.holds_label(name) for name in absent
    ):
        raise ValueError(
            f"the header on line {header.line} has {len(names)} columns, and this row has "
            f"{len(cells)}; a cell that holds {header.delimiter!r} or a line break needs quotes"
        )
    return cells[: len(names)] + [""] * len(absent)


def _parser(name: str, wanted: Wanted) -> Callable[[str], Any] | None:
    """For the few columns whose text may stand for a list or an object."""
    if fold(name) in map(fold, wanted.prompt_keys):
        return _prompt
    if fold(name) in map(fold, wanted.label_keys):
        return None
    if wanted.holds_prompt(name) or wanted.holds_label(name) or name in _OBJECT_COLUMNS:
        return lambda cell: structure(cell) if cell.startswith("{") else cell
    if name and name == wanted.tools_key:
        return lambda cell: structure(cell) if cell.startswith("[") else cell
    return None


def _prompt(cell: str) -> Any:
    if not _MESSAGE_LIST.match(cell):
        return cell
    if isinstance(messages := structure(cell), str):
        raise ValueError(f"the prompt starts as a message list, but is no valid JSON: {cell:.60}")
    return messages
