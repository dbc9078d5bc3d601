"""Keys and values that outlive their request, for the next turn of a conversation."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ROOT = -1
# Each token also takes an entry in a dict, which for a tiny model is the larger part.
_MAX_TOKENS = 2**20


class PrefixStore:
    """A trie with a node for each token, so what conversations share is stored once."""

    def __init__(self, capacity: int) -> None:
        self._capacity = min(capacity, _MAX_TOKENS)
        self.clear()

    def clear(self) -> None:
        # From (the parent's slot, token) to a slot, least recently used first. A parent is always
        # used after its children, so the first entry is a leaf.
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()
        # For each layer's keys and then its values: [heads, slots, size].
        self.tensors: list[Tensor] = []

    def match(self, ids: Sequence[int]) -> list[int]:
        """The slots of the longest stored prefix. They are valid until the next `add`."""
        slots: list[int] = []
        for token in ids:
            slot = self._slots.get((slots[-1] if slots else _ROOT, token))
            if slot is None:
                break
            slots.append(slot)
        self._touch(ids, slots)
        return slots

    def add(self, ids: Sequence[int], read: Callable[[int, int], list[Tensor]]) -> None:
        """`read(start, end)` gives those tokens' tensors, laid out as `tensors` is."""
        ids = ids[: self._capacity]
        slots = self.match(ids)
        if (known := len(slots)) == len(ids):
            return
        # All that can fail comes before the trie changes.
        fresh = read(known, len(ids))
        self._make_room(min(self._capacity, len(self._slots) + len(ids) - known), fresh)
        for token in ids[known:]:
            is_full = len(self._slots) == self._capacity
            slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
            self._slots[slots[-1] if slots else _ROOT, token] = slot
            slots.append(slot)
        self._touch(ids, slots)
        places = torch.tensor(slots[known:], device=fresh[0].device)
        for stored, new in zip(self.tensors, fresh, strict=True):
            stored.index_copy_(1, places, new)

    def _touch(self, ids: Sequence[int], slots: list[int]) -> None:
        for place in reversed(range(len(slots))):
            self._slots.move_to_end((slots[place - 1] if place else _ROOT, ids[place]))

    def _make_room(self, needed: int, like: list[Tensor]) -> None:
        self.tensors = self.tensors or [tensor[:, :0] for tensor in like]
        for index, stored in enumerate(self.tensors):
            heads, length, size = stored.shape
            if length < needed:
                self.tensors[index] = stored.new_empty(heads, min(2 * needed, self._capacity), size)
                self.tensors[index][:, :length] = stored
