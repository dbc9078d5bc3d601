"""Brings whole tensors to rank 0, one at a time."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from rollmesh_trainer.checkpoint.shards import Piece, as_matrix, in_slices
from rollmesh_trainer.distributed.comm import Ranks


class Gatherer:
    """All ranks make one, and then call `gather` for the same names in the same order."""

    def __init__(self, ranks: Ranks, pieces: list[Piece]) -> None:
        self._ranks = ranks
        self._own = defaultdict(list)
        for piece in in_slices(pieces):
            if not piece.is_replica:
                self._own[piece.name].append(piece)
        places = [
            [name, p.row, p.column, *p.values.shape] for name, own in self._own.items() for p in own
        ]
        self._elsewhere = defaultdict(list)
        for rank, theirs in enumerate(ranks.collect(places)[1:], start=1):
            for name, *place in theirs:
                self._elsewhere[name].append((rank, *place))

    def gather(self, name: str, dtype: torch.dtype, into: Tensor | None) -> None:
        """`into` is None on all ranks but 0."""
        if into is None:
            for piece in self._own[name]:
                dist.send(piece.values.to(dtype), 0)
            return

        def put(row: int, column: int, values: Tensor) -> int:
            rows, columns = values.shape
            as_matrix(into)[row : row + rows, column : column + columns].copy_(values)
            return values.numel()

        filled = sum(put(piece.row, piece.column, piece.values) for piece in self._own[name])
        for rank, row, column, *shape in self._elsewhere[name]:
            values = torch.empty(shape, dtype=dtype, device=self._ranks.device)
            dist.recv(values, rank)
            filled += put(row, column, values)
        if filled != into.numel():
            raise RuntimeError(f"the ranks hold {filled} of the {into.numel()} elements of {name}")
