"""Rows in a temporary file, with four numbers for each in memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import overload

import msgspec
import xxhash

from rollmesh.data.example import MAX_ROW_BYTES, TOO_LARGE, Example, Origin, text_of
from rollmesh.errors import InputError, RunError
from rollmesh.limits import MAX_JSON_VALUES, MIB
from rollmesh.utils.json import require_few_values, to_json

_BATCH_ROWS = 512
_BATCH_BYTES = 4 * MIB
_encode = msgspec.json.Encoder().encode


def in_batches(rows: Iterable[Example]) -> Iterator[tuple[list[Example], list[bytes]]]:
    """Batches of bounded size, each with its rows as the store holds them."""
    batch, lines, size = [], [], 0
    for row in rows:
        line = _encode((row.prompt, row.label, row.metadata))
        if (length := len(line)) > MAX_JSON_VALUES:
            _require_sendable(row, length)
        batch.append(row)
        lines.append(line)
        size += length
        if size > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
            yield batch, lines
            batch, lines, size = [], [], 0
    if batch:
        yield batch, lines


def _require_sendable(row: Example, size: int) -> None:
    """A request's JSON has spaces, so it is larger than the store's."""
    if size <= MAX_ROW_BYTES:
        text = to_json((row.prompt, row.label, row.metadata))
        size = len(text.encode())
    if size > MAX_ROW_BYTES:
        raise InputError(f"{row.place}: {TOO_LARGE}")
    try:
        require_few_values(text)
    except ValueError as error:
        raise InputError(f"{row.place}: the row is too large: {error}") from None


class ExampleCache(Sequence[Example]):
    """Being a copy, it is the same for every format, and an edit to a file cannot reach a run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="rollmesh-rows-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._positions = array("q")
        self._origin_numbers = array("i")
        self.origins: list[Origin] = []
        # For finding the same prompt in another store of this process.
        self.prompt_hashes = array("q")
        self._hash = xxhash.xxh3_128()

    def extend(self, rows: Sequence[Example], lines: Sequence[bytes]) -> None:
        """Takes a batch from `in_batches`."""
        data = b"".join(lines)
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"cannot copy the rows to {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from None
        if any(map(attrgetter("written"), rows)):
            data = b"".join(
                _encode((*row.written, row.metadata)) if row.written else line
                for row, line in zip(rows, lines, strict=True)
            )
        self._hash.update(data)
        self.prompt_hashes.fromlist([hash(text_of(row.prompt).strip()) for row in rows])
        ends = accumulate(map(len, lines), initial=self._offsets[-1])
        self._offsets.fromlist(list(ends)[1:])
        self._positions.fromlist([row.position for row in rows])
        for origin, run in groupby(map(attrgetter("origin"), rows)):
            if self.origins[-1:] != [origin]:
                self.origins.append(origin)
            self._origin_numbers += array("i", [len(self.origins) - 1]) * len(list(run))

    def digest(self) -> str:
        """Of the rows as they are written, and their order, in whatever files they lie."""
        return self._hash.hexdigest()

    def place(self, index: int) -> tuple[Origin, int]:
        """A row's origin and position, without reading it."""
        return self.origins[self._origin_numbers[index]], self._positions[index]

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        start, end = self._offsets[chosen : chosen + 2]
        line = os.pread(self._file.fileno(), end - start, start)
        prompt, label, metadata = msgspec.json.decode(line)
        return Example(prompt, label, metadata, *self.place(chosen))
