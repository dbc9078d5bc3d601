"""Rows in a temporary file, with three numbers for each in memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import overload

import msgspec
import xxhash

from rollmesh.data.rows import Origin, Row
from rollmesh.errors import RunError


class RowStore(Sequence[Row]):
    """Being a copy, it is the same for every format, and an edit to a file cannot reach a run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="rollmesh-rows-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._positions = array("q")
        self._origin_numbers = array("i")
        self._origins: list[Origin] = []
        self._hash = xxhash.xxh3_128()

    def extend(self, rows: Sequence[Row]) -> None:
        encode = msgspec.json.Encoder().encode
        lines = [encode((row.prompt, row.label, row.metadata)) for row in rows]
        data = b"".join(lines)
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"cannot copy the rows to {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from None
        self._hash.update(data)
        ends = accumulate(map(len, lines), initial=self._offsets[-1])
        self._offsets.extend(islice(ends, 1, None))
        self._positions.extend([row.position for row in rows])
        origins, numbers = self._origins, []
        for row in rows:
            if not origins or row.origin is not origins[-1]:
                origins.append(row.origin)
            numbers.append(len(origins) - 1)
        self._origin_numbers.extend(numbers)

    def digest(self) -> str:
        """Of the rows' content and order, whatever files and formats they came from."""
        return self._hash.hexdigest()

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        start, end = self._offsets[chosen : chosen + 2]
        line = os.pread(self._file.fileno(), end - start, start)
        prompt, label, metadata = msgspec.json.decode(line)
        origin = self._origins[self._origin_numbers[chosen]]
        return Row(prompt, label, metadata, origin, self._positions[chosen])
