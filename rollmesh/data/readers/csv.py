"""CSV and TSV as spreadsheets and scripts save them. A cell is text, so `007` stays as typed."""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rollmesh.data.cells import messages_in, parse_cell, strings_in
from rollmesh.data.example import TOO_LARGE, Columns, ColumnSpec, FileRow, fold
from rollmesh.data.readers.encoding import open_text
from rollmesh.errors import InputError
from rollmesh.limits import MAX_REQUEST_BYTES

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_HEADER_CHARACTERS = 2**14
# Files with these are often written with no quoting at all, so a quote may be only text.
_RARELY_QUOTED = "\t|"
# The columns in which slime and verl keep an object.
_OBJECT_COLUMNS = ("metadata", "extra_info", "reward_model")


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        names = list(map(_name_in, self.cells))
        while names and not names[-1]:
            names.pop()
        return names


def _name_in(cell: str) -> str:
    """A header cell's name, without the quotes that stay after a space or a byte-order mark."""
    return cell.strip().lstrip("\ufeff").strip('"').strip()


class _Layout:
    """The columns of the rows under one header."""

    def __init__(self, header: _Header, spec: ColumnSpec, known: Iterable[str]) -> None:
        """A column that is one of `known` takes that spelling."""
        spellings = {fold(name): name for name in known}
        self.header = header
        self.names = [spellings.get(fold(name), name) for name in header.names]
        for name in filter(None, self.names):
            if self.names.count(name) > 1:
                raise ValueError(f"two columns have the name {name!r}")
        self._parsers = [(name, parse) for name in self.names if (parse := _parser(name, spec))]
        self._needed = [
            index
            for index, name in enumerate(self.names)
            if spec.holds_prompt(name) or spec.holds_label(name)
        ]
        needed = {fold(self.names[index]) for index in self._needed}
        # Joined files have several headers, each in its own order and letter case.
        self._header_names = (
            needed if len(needed) > 1 else {fold(name) for name in self.names if name}
        )
        self._longest_name = max(self._header_names, key=len, default="")

    def is_header(self, cells: list[str], text: str) -> bool:
        """Whether a row is a later header. `text`, all its cells joined, rules most rows out."""
        return self._longest_name in text.casefold() and self._header_names.issubset(
            fold(_name_in(cell)) for cell in cells
        )

    def is_several_rows(self, cells: list[str]) -> bool:
        """Whether each line of a row would be a whole row too, if its quotes were only text."""
        delimiter = self.header.delimiter
        lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line]
        last = max(self._needed, default=0)
        return (
            len(lines) > 1
            and len(self.names) > 1
            and all(len(line) > max(last, 1) for line in lines)
            and all(line[index].strip() for line in (lines[0], lines[-1]) for index in self._needed)
            and not any("".join(line[len(self.names) :]).strip() for line in lines)
        )

    def columns(self, cells: list[str]) -> Columns:
        if len(cells) != len(self.names):
            cells = self._padded(cells)
        columns: Columns = dict(zip(self.names, cells, strict=True))
        # A column without a name is a margin, or the row numbers that pandas adds.
        columns.pop("", None)
        for name, parse in self._parsers:
            columns[name] = parse(columns[name])
        return columns

    def _padded(self, cells: list[str]) -> list[str]:
        """The cells at the header's width. Programs add empty cells at the end, or omit them."""
        header, width = self.header, len(self.names)
        if "".join(cells[width:]).strip() or len(cells) <= max(self._needed, default=0):
            raise ValueError(
                f"the header on line {header.line} has {width} columns, and this row has "
                f"{len(cells)}; a cell that holds {header.delimiter!r} or a line break needs quotes"
            )
        return cells[:width] + [""] * (width - len(cells))


def read_csv(path: Path, spec: ColumnSpec, usual_delimiter: str | None) -> Iterator[FileRow]:
    """The rows of a table. `usual_delimiter` is None if the file's ending does not name one."""
    csv.field_size_limit(MAX_REQUEST_BYTES)
    header = _find_header(path, spec, usual_delimiter)
    if header is None:
        return
    line, delimiter, width = header.line, header.delimiter, len(header.names)
    is_padded = all(cell.startswith(" ") for cell in header.cells[1:width]) and width > 1
    known = (*_OBJECT_COLUMNS, "data_source", spec.tools_key)
    with open_text(path) as stream:
        lines = islice(stream, header.line, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
        try:
            layout = _Layout(header, spec, known)
            line += 1
            for cells in reader:
                text = "".join(cells)
                if "\n" in text and delimiter in _RARELY_QUOTED and layout.is_several_rows(cells):
                    raise csv.Error(f"it joins this row to line {header.line + reader.line_num}")
                if layout.is_header(cells, text):
                    later = _Header(line, delimiter, cells)
                    layout = _Layout(later, spec, (*known, *layout.names))
                elif text.strip(" \t\xa0\x1a"):
                    yield line, layout.columns(cells)
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(f"{path}, line {line}: {TOO_LARGE}") from None
            raise InputError(
                f"{path}, line {line}: a quote is unclosed or misplaced ({error}); "
                'put the cell in quotes, and write each quote inside it as ""'
            ) from None
        except UnicodeDecodeError:
            raise
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None


def read_csv_label(label: Any, key: str) -> Any:
    """A label, as a list if its cell spells one. A dotted key's value has its type already."""
    return strings_in(label) if type(label) is str and "[" in label and "." not in key else label


def _find_header(path: Path, spec: ColumnSpec, usual_delimiter: str | None) -> _Header | None:
    """The first line that names the prompt and label columns. That also settles the delimiter."""
    with open_text(path) as stream:
        lines = [text[:_HEADER_CHARACTERS] for text in islice(stream, _HEADER_WITHIN_LINES)]
    candidates = [
        _Header(number, delimiter, next(csv.reader([text], delimiter=delimiter)))
        for number, text in enumerate(lines, start=1)
        for delimiter in dict.fromkeys((usual_delimiter or "") + _DELIMITERS)
    ]
    candidates = [header for header in candidates if header.names]

    def keys_found(header: _Header) -> int:
        names = header.names
        return 2 * any(map(spec.holds_prompt, names)) + any(map(spec.holds_label, names))

    best = max(candidates, key=keys_found, default=None)
    if best is None:
        return None
    if not keys_found(best):
        if usual_delimiter is None:
            raise InputError(
                f"{path}: unknown format; the file is not JSON, Parquet or Arrow, and has no CSV "
                f"header that names {spec.prompt_keys[0]!r}. Convert it to one of these, or if "
                f"it is a table, set {spec.table}.prompt_key to its column of prompts"
            )
        # Only the message about the missing key is left to get right: skip titles.
        return next((header for header in candidates if sum(map(bool, header.names)) > 1), best)
    return best


def _parser(name: str, spec: ColumnSpec) -> Callable[[str], Any] | None:
    """The parser for one of the few columns whose text may stand for a list or an object."""
    if fold(name) in map(fold, spec.prompt_keys):
        return messages_in
    if fold(name) in map(fold, spec.label_keys):
        return None
    if spec.holds_prompt(name) or spec.holds_label(name) or name in _OBJECT_COLUMNS:
        return lambda cell: parse_cell(cell) if cell.startswith("{") else cell
    if name and name == spec.tools_key:
        return lambda cell: parse_cell(cell) if cell.startswith("[") else cell
    return None
