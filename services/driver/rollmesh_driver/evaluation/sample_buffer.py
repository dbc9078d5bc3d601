"""Buffers an evaluation's samples on disk, until all are in and can go to the trainer."""

from collections.abc import Iterator
from typing import Self

from rollmesh.limits import CHUNK_BYTES
from rollmesh.runs.jsonl import SAME_ROW, Record, encode_jsonl
from rollmesh.runs.large_values import replace_values
from rollmesh.utils.scratch_file import ScratchFile


class SampleBuffer:
    """Takes each example's records in any order, and gives them back in the examples' order."""

    def __init__(self) -> None:
        self._file = ScratchFile("samples")
        self._spans: dict[int, range] = {}

    @property
    def size(self) -> int:
        return self._file.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, index: int, records: list[Record]) -> None:
        """Add one example's records. Only the first keeps the label and metadata."""
        first, *others = records
        data = encode_jsonl(
            [first, *(replace_values(record, {SAME_ROW: True}) for record in others)]
        )
        self._spans[index] = range(self.size, self.size + len(data))
        self._file.append(data)

    def chunks(self) -> Iterator[bytes]:
        """Yield all records as JSONL, in chunks that fit an RPC's messages."""
        chunk = bytearray()
        for _, span in sorted(self._spans.items()):
            for start in span[::CHUNK_BYTES]:
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
                chunk += self._file.read(start, min(start + CHUNK_BYTES, span.stop))
        yield bytes(chunk)
