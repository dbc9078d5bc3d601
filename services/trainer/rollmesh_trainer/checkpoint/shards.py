"""A rank's share of the model, as rectangles of the Hugging Face tensors.

Every layout reduces to these, so loading, checkpoints and export are the same code for all.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

_SLICE_ELEMENTS = 2**22


@dataclass(frozen=True)
class TensorShard:
    """A view of a rank's memory, which lies at (row, column) of the tensor `name` as a matrix."""

    name: str
    row: int
    column: int
    values: Tensor
    # Another rank has the same values, and is the one that saves and sends them.
    is_replica: bool = False


@dataclass(frozen=True)
class RowSlice:
    """Some consecutive rows of a rank's parameter, and where they lie in a whole tensor."""

    name: str
    rows: int
    row: int = 0
    column: int = 0


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A shape as (rows, columns). The last dimension gives the columns, but a vector has one."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def in_slices(shards: Iterable[TensorShard]) -> Iterator[TensorShard]:
    """The same values in small shards, so that a copy on the way never holds a large tensor."""
    for shard in shards:
        rows = max(1, _SLICE_ELEMENTS // shard.values.shape[1])
        for start in range(0, len(shard.values), rows):
            yield replace(shard, row=shard.row + start, values=shard.values[start : start + rows])


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().view(matrix_shape(tensor.shape))


def flat_shards(
    slices: Sequence[RowSlice], width: int, flat: Tensor, start: int, *, is_replica: bool
) -> Iterator[TensorShard]:
    """The shards in `flat`, which has a parameter's elements from `start` on.

    A distributed optimizer cuts a parameter anywhere, so the first and last row may be partial.
    """
    offset, end = 0, start + len(flat)
    for row_slice in slices:
        at, stop = max(start, offset), min(end, offset + row_slice.rows * width)
        while at < stop:
            row, column = divmod(at - offset, width)
            rows = 1 if column else max(1, (stop - at) // width)
            columns = min(width - column, stop - at)
            values = flat[at - start :][: rows * columns].view(rows, columns)
            top, left = row_slice.row + row, row_slice.column + column
            yield TensorShard(row_slice.name, top, left, values, is_replica)
            at += rows * columns
        offset += row_slice.rows * width
