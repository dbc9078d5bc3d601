"""Buffers an evaluation's samples on disk, until all are in and can go to the trainer."""

import os
import tempfile
from collections.abc import Iterator
from typing import Self

from rollmesh.errors import RunError
from rollmesh.limits import CHUNK_BYTES
from rollmesh.runs.jsonl import SAME_ROW, Record, encode_lines
from rollmesh.runs.large_values import with_values


class SampleBuffer:
    """Takes each example's records in any order, and gives them back in the examples' order."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="rollmesh-samples-")  # noqa: SIM115
        self._spans: dict[int, range] = {}
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, index: int, records: list[Record]) -> None:
        """Add one example's records. Only the first keeps the label and metadata."""
        first, *others = records
        data = encode_lines([first, *(with_values(record, {SAME_ROW: True}) for record in others)])
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from None
        self._spans[index] = range(self.size, self.size + len(data))
        self.size += len(data)

    def chunks(self) -> Iterator[bytes]:
        """Yield all records as JSONL, in chunks that fit an RPC's messages."""
        chunk = bytearray()
        for _, span in sorted(self._spans.items()):
            for start in span[::CHUNK_BYTES]:
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
                chunk += os.pread(self._file.fileno(), min(CHUNK_BYTES, span.stop - start), start)
        yield bytes(chunk)
