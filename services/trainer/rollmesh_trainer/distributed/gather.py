"""Brings whole tensors to rank 0, one at a time."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from rollmesh_trainer.checkpoint.shards import TensorShard, as_matrix, in_slices
from rollmesh_trainer.distributed.comm import Ranks


class Gatherer:
    """Assembles tensors from their shards. All ranks `gather` the same names in one order."""

    def __init__(self, ranks: Ranks, shards: list[TensorShard]) -> None:
        self._ranks = ranks
        self._own = defaultdict(list)
        for shard in in_slices(shards):
            if not shard.is_replica:
                self._own[shard.name].append(shard)
        places = [
            [name, p.row, p.column, *p.values.shape] for name, own in self._own.items() for p in own
        ]
        self._elsewhere = defaultdict(list)
        for rank, theirs in enumerate(ranks.gather_json(places)[1:], start=1):
            for name, *place in theirs:
                self._elsewhere[name].append((rank, *place))

    def gather(self, name: str, dtype: torch.dtype, into: Tensor | None) -> None:
        """Fill `into`, which is None on all ranks but 0, with one whole tensor."""
        if into is None:
            for shard in self._own[name]:
                dist.send(shard.values.to(dtype), 0)
            return

        def put(row: int, column: int, values: Tensor) -> int:
            rows, columns = values.shape
            as_matrix(into)[row : row + rows, column : column + columns].copy_(values)
            return values.numel()

        filled = sum(put(shard.row, shard.column, shard.values) for shard in self._own[name])
        for rank, row, column, *shape in self._elsewhere[name]:
            values = torch.empty(shape, dtype=dtype, device=self._ranks.device)
            dist.recv(values, rank)
            filled += put(row, column, values)
        if filled != into.numel():
            raise RuntimeError(f"the ranks hold {filled} of the {into.numel()} elements of {name}")
