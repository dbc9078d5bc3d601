"""Forward passes whose attention is a kernel that finds the rows' slots on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.recurrent import Mix
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh_rollout.engines.torch.cuda.graphs import DecodeGraphs
from rollmesh_rollout.engines.torch.kv_cache import Batch, CacheAttention, KVCache, PackedRow
from rollmesh_rollout.engines.torch.model_runner import Outputs, recorded
from rollmesh_rollout.engines.torch.transfers import to_device

TILE_TOKENS = 128
# The table's least size. When it grows, every graph is captured anew.
_TABLE_ROWS, _TABLE_TOKENS = 256, 2**16


class Layout(NamedTuple):
    """Where the tokens of a batch find their keys."""

    # A line of slots for each row.
    table: Tensor
    # For each token, its row's line and its position in that.
    lines: Tensor
    positions: Tensor
    # So many tokens, at the start, are each their row's only new one.
    decoding: int
    # [tiles, 2]: the other tokens in runs of one row, as the first one and the count.
    tiles: Tensor | None


Kernel = Callable[[Layout, Tensor, Tensor, Tensor, float, int | None, Tensor | None], Tensor]
# `KVCache.forward`, or a faster form of it.
Forward = Callable[[KVCache, CausalLM, Tensor, CacheAttention, Mix | None], Tensor]


def tiles_of(batch: Batch, device: torch.device) -> Tensor | None:
    """The batch's `Layout.tiles`, or None if it only decodes."""
    bounds = pairwise(accumulate(batch.counts[batch.decoding :], initial=batch.decoding))
    tiles = [
        (first, min(TILE_TOKENS, end - first))
        for start, end in bounds
        for first in range(start, end, TILE_TOKENS)
    ]
    return to_device(np.array(tiles), device) if tiles else None


class KernelPasses:
    """Runs batches with a `Kernel`, and those that only decode as graphs, if it has `graphs`."""

    def __init__(
        self, causal_lm: CausalLM, kernel: Kernel, forward: Forward = KVCache.forward
    ) -> None:
        self._causal_lm = causal_lm
        self._device = causal_lm.device
        self._kernel = kernel
        self.forward = forward
        self.graphs: DecodeGraphs | None = None
        self.clear()

    def clear(self) -> None:
        """Free the table and the graphs. The next pass may be on another cache."""
        self._table = torch.empty(0, 0)
        self._lines: dict[PackedRow, int] = {}
        if self.graphs:
            self.graphs.clear()

    def run(
        self, cache: KVCache, batch: Batch, routing: RoutingReplay | None, mix: Mix | None = None
    ) -> Outputs:
        """The hidden states of the batch's tokens. A row that it lacks is taken to have ended."""
        lines = np.repeat(self._lines_of(batch.rows, cache.size), batch.counts)
        inputs = batch.placed(self._device, np.concatenate([batch.inputs, lines[None]]))
        tiles = tiles_of(batch, self._device)

        def step(inputs: Tensor) -> Outputs:
            _, positions, slots, _, lines = inputs
            self._table.view(-1).index_copy_(
                0, lines * self._table.shape[1] + positions, slots.int()
            )
            decoding = len(slots) if tiles is None else batch.decoding
            attention = partial(
                self._kernel, Layout(self._table, lines, positions, decoding, tiles)
            )
            forward = partial(self.forward, cache, self._causal_lm, inputs, attention, mix)
            return recorded(routing, forward)

        only_decodes = tiles is None and not batch.runs
        if self.graphs and only_decodes and batch.decoding <= self.graphs.sizes[-1]:
            return self.graphs.run(step, inputs, records=routing is not None)
        return step(inputs)

    def _lines_of(self, rows: Sequence[PackedRow], cache_size: int) -> list[int]:
        """Each row's line of the table. Line 0 is for the padding of a graph."""
        longest = max(len(row.slots) for row in rows)
        if len(rows) >= len(self._table) or longest > self._table.shape[1]:
            self.clear()
            height = 1 + (_TABLE_ROWS if len(rows) <= _TABLE_ROWS else 2 * len(rows))
            width = min(cache_size, max(_TABLE_TOKENS, 2 * longest))
            self._table = torch.empty(height, width, dtype=torch.int32, device=self._device)
        self._lines = {row: self._lines[row] for row in rows if row in self._lines}
        free = set(range(1, len(self._table))).difference(self._lines.values())
        for row in rows:
            if row not in self._lines:
                line = self._lines[row] = free.pop()
                slots = to_device(np.array(row.slots, np.int32), self._device)
                self._table[line, : len(slots)] = slots
        return [self._lines[row] for row in rows]
