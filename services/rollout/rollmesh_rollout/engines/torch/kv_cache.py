"""The KV cache of the running batch, stored so that one batched product serves all rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROW_GROWTH = 1.2
_LENGTH_GROWTH = 1.5
_MIN_SIZE = 16


class PaddedCache:
    """For each layer, keys and values of shape [rows, heads, length, size].

    The rows in use are always the first ones. Padding holds finite numbers, which callers mask.
    """

    def __init__(self) -> None:
        self._layers: list[list[Tensor]] = []
        self._rows = 0
        self._length = 0

    def arrange(self, sources: Sequence[int | None], length: int) -> list[int]:
        """Make room for `length` tokens, and give each source a row of its own.

        A source is a present row, whose content carries over, or None for an empty one. Rows that
        are not named are freed, and a row named twice is copied. Most rows stay where they are.
        """
        if not sources:
            self._layers, self._rows, self._length = [], 0, 0
            return []
        if len(sources) > self._rows or length > self._length:
            return self._reallocate(sources, length)

        keepers = {
            source: index
            for index, source in enumerate(sources)
            if source is not None and source < len(sources)
        }
        free = (row for row in range(len(sources)) if row not in keepers)
        rows = [
            source if source is not None and keepers.get(source) == index else next(free)
            for index, source in enumerate(sources)
        ]
        moves = [move for move in _moves(sources, rows) if move[0] != move[1]]
        if moves and self._layers:
            old, new = torch.tensor(moves, device=self._layers[0][0].device).unbind(1)
            for layer in self._layers:
                for stored in layer:
                    stored[new, :, :length] = stored[old, :, :length]
        return rows

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values. On its first use they take their shape from these."""
        if index == len(self._layers):
            self._layers.append([self._allocate(key), self._allocate(value)])
        return self._layers[index]

    def read(self, row: int, start: int, end: int) -> list[Tensor]:
        """Views of each layer's keys and then its values: [heads, end - start, size]."""
        return [stored[row, :, start:end] for layer in self._layers for stored in layer]

    def _reallocate(self, sources: Sequence[int | None], length: int) -> list[int]:
        kept = min(self._length, length)
        self._rows = int(len(sources) * _ROW_GROWTH)
        self._length = max(int(length * _LENGTH_GROWTH), _MIN_SIZE)
        rows = list(range(len(sources)))
        moves = _moves(sources, rows)
        old, new = [move[0] for move in moves], [move[1] for move in moves]
        # Tensor by tensor, so that the old and the new cache never both exist whole.
        for layer in self._layers:
            for place, stored in enumerate(layer):
                layer[place] = self._allocate(stored)
                layer[place][new, :, :kept] = stored[old, :, :kept]
        return rows

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_zeros(self._rows, like.shape[1], self._length, like.shape[3])


def _moves(sources: Sequence[int | None], rows: Sequence[int]) -> list[tuple[int, int]]:
    return [(source, row) for source, row in zip(sources, rows, strict=True) if source is not None]
