"""The prefix cache: KV cache that outlives its request, for the next turn of a conversation."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ROOT = -1
# Each token also takes an entry in a dict, which for a tiny model is the larger part.
_MAX_TOKENS = 2**20


class PrefixCache:
    """An LRU trie over `ModelInput.prefix_keys`, so that what inputs share is stored once."""

    def __init__(self, capacity: int) -> None:
        self._capacity = min(capacity, _MAX_TOKENS)
        self.clear()

    def clear(self) -> None:
        # From (the parent's slot, prefix key) to a slot, least recently used first. A parent is
        # always used after its children, so the first entry is a leaf.
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()
        # For each layer's keys and then its values: [heads, slots, size].
        self.tensors: list[Tensor] = []

    def match(self, keys: Sequence[int]) -> list[int]:
        """The slots of the longest stored prefix. They are valid until the next `add`."""
        slots: list[int] = []
        for key in keys:
            slot = self._slots.get((slots[-1] if slots else _ROOT, key))
            if slot is None:
                break
            slots.append(slot)
        self._touch(keys, slots)
        return slots

    def add(self, keys: Sequence[int], read: Callable[[int, int], list[Tensor]]) -> None:
        """Store a sequence. `read(start, end)` gives those tokens' tensors, as in `tensors`."""
        keys = keys[: self._capacity]
        slots = self.match(keys)
        if (known := len(slots)) == len(keys):
            return
        # All that can fail comes before the trie changes.
        fresh = read(known, len(keys))
        self._make_room(min(self._capacity, len(self._slots) + len(keys) - known), fresh)
        for key in keys[known:]:
            is_full = len(self._slots) == self._capacity
            slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
            self._slots[slots[-1] if slots else _ROOT, key] = slot
            slots.append(slot)
        self._touch(keys, slots)
        places = torch.tensor(slots[known:], device=fresh[0].device)
        for stored, new in zip(self.tensors, fresh, strict=True):
            stored.index_copy_(1, places, new)

    def _touch(self, keys: Sequence[int], slots: list[int]) -> None:
        for place in reversed(range(len(slots))):
            self._slots.move_to_end((slots[place - 1] if place else _ROOT, keys[place]))

    def _make_room(self, needed: int, like: list[Tensor]) -> None:
        self.tensors = self.tensors or [tensor[:, :0] for tensor in like]
        for index, stored in enumerate(self.tensors):
            heads, length, size = stored.shape
            if length < needed:
                self.tensors[index] = stored.new_empty(heads, min(2 * needed, self._capacity), size)
                self.tensors[index][:, :length] = stored
