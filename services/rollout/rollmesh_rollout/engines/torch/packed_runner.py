"""Decodes and prefills all rows in one forward pass.

A token's keys and values are stored once, however many rows have it. A new row takes what it can
from a running row whose prompt begins alike, and from the prefix cache. In a hybrid model only
forks share tokens, since a recurrent state cannot be cut back to a prefix.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from torch import Tensor

from rollmesh.generation.model_input import ModelInput, Run
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.prefix_tree import Ints
from rollmesh.models.recurrent import Mix, StepMix
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh_rollout.engines.torch.kv_cache import Batch, KVCache, PackedRow
from rollmesh_rollout.engines.torch.model_runner import Outputs, Prefill, recorded
from rollmesh_rollout.engines.torch.plain_attention import PlainAttention
from rollmesh_rollout.engines.torch.prefix_cache import PrefixCache
from rollmesh_rollout.engines.torch.transfers import to_device

# What follows a stem is padded to the longest, so a prompt joins a group only with a short suffix.
_MAX_SUFFIX_TOKENS = 256
# An idle cache on a CPU keeps the pages of this many tokens, since fresh ones are slow.
_IDLE_TOKENS = 4096


class Passes(Protocol):
    """A device's fast way to run batches."""

    def run(
        self, cache: KVCache, batch: Batch, routing: RoutingReplay | None, mix: Mix | None = None
    ) -> Outputs:
        """The hidden states of the batch's tokens, whose keys and values go into the cache."""

    def clear(self) -> None:
        """Free what it keeps between passes."""


class PackedRunner:
    """A `ModelRunner` that batches all rows, for models that support packing."""

    can_chunk = True

    def __init__(self, causal_lm: CausalLM, cache_tokens: int, passes: Passes | None) -> None:
        self.can_rewind = not causal_lm.is_hybrid
        self._causal_lm = causal_lm
        self._cache = KVCache(cache_tokens)
        self._passes = passes
        self.clear()

    def clear(self) -> None:
        self._rows: dict[PackedRow, None] = {}
        self._place_of: dict[int, int] = {}
        self._prefix_cache = PrefixCache(self._cache)
        if self._passes:
            self._passes.clear()
        self._cache.clear()

    @property
    def free_tokens(self) -> int:
        return self._cache.unheld

    def start(self, prefill: Prefill, spare: int) -> PackedRow | None:
        keys = prefill.input.prefix_keys
        row = self._from_running(np.array(keys[: prefill.prompt_length], np.int64), prefill)
        if prefill.is_shared:
            cached = self._prefix_cache.match(keys[: prefill.reusable])
            if len(cached) > len(row.slots):
                row.slots.extend(cached[len(row.slots) :])
                row.computed = len(cached)
        row.fed, row.images = len(row.slots), prefill.input.images
        row.shift = self._causal_lm.vision.shift(row.images)
        self._cache.hold(row.slots)
        if len(keys) - row.fed + spare > self.free_tokens:
            self._cache.release(row.slots)
            return None
        row.slots.extend(self._take(len(keys) - row.fed))
        self._rows[row] = None
        return row

    def fork(self, row: PackedRow) -> PackedRow:
        child = replace(row, slots=row.slots[:])
        self._cache.hold(child.slots)
        self._rows[child] = None
        return child

    def end(self, row: PackedRow) -> None:
        del self._rows[row]
        self._cache.release(row.slots)
        self._free_if_idle()

    def advance(
        self,
        feeds: Sequence[tuple[PackedRow, Sequence[int]]],
        routing: RoutingReplay | None,
        drawn: Tensor | None = None,
    ) -> Outputs:
        (batch, last_slots), device = self._batch(feeds), self._causal_lm.device
        self._place_of = {slot: place for place, slot in enumerate(batch.inputs[2].tolist())}
        last = to_device(np.array([self._place_of[slot] for slot in last_slots.tolist()]), device)
        if drawn is not None:
            batch = batch._replace(drawn=drawn.index_copy(0, last, drawn))
        mix = None
        if self._causal_lm.is_hybrid:
            mix = StepMix([row.state for row in batch.rows], batch.counts, device)
            for row, state in zip(batch.rows, mix.states, strict=True):
                row.state = state
        with self._causal_lm.vision.showing(batch.runs):
            if self._passes:
                hidden, experts = self._passes.run(self._cache, batch, routing, mix)
            else:
                inputs, attention = batch.placed(device), PlainAttention(batch, device)
                hidden, experts = recorded(
                    routing, lambda: self._cache.forward(self._causal_lm, inputs, attention, mix)
                )
        return self._causal_lm.logits(hidden.index_select(0, last)), experts

    def rewind(self, row: PackedRow, count: int) -> None:
        row.fed = row.computed = row.fed - count
        self._cache.release(row.slots[row.fed :])
        del row.slots[row.fed :]

    def places(self, row: PackedRow, start: int) -> Sequence[int]:
        places = map(self._place_of.get, row.slots[start : row.fed])
        return [place for place in places if place is not None]

    def cache_prefix(self, row: PackedRow, fed: ModelInput) -> None:
        if row.prompt_keys is not None:
            self._prefix_cache.add(fed.prefix_keys, row.slots)

    def reset_prefix_cache(self) -> None:
        self._prefix_cache.drop(len(self._prefix_cache))
        for row in self._rows:
            row.prompt_keys = None
        self._free_if_idle()

    def _from_running(self, keys: Ints, prefill: Prefill) -> PackedRow:
        """A new row, with the slots of the running prompt that has the most in common with it."""
        shared_keys = None if self._causal_lm.is_hybrid else keys
        row = PackedRow(array("q"), 0, 0, shared_keys, object(), len(keys))
        prompts = {
            other.slots[len(other.prompt_keys) - 1]: (other, other.prompt_keys)
            for other in self._rows
            if other.prompt_keys is not None
        }
        common = {other: _common_length(its_keys, keys) for other, its_keys in prompts.values()}
        if not common:
            return row
        source = max(common, key=common.__getitem__)
        length = common[source]
        if source.computed > prefill.reusable:
            length = min(length, prefill.reusable)
        row.slots = source.slots[:length]
        stem = min(length, source.stem)
        if len(keys) - stem <= min(stem, _MAX_SUFFIX_TOKENS if prefill.is_shared else 1):
            row.group, row.stem = source.group, stem
        row.computed = min(length, source.computed)
        return row

    def _batch(self, feeds: Sequence[tuple[PackedRow, Sequence[int]]]) -> tuple[Batch, Ints]:
        """The batch, and the slot at which each feed ends. An empty feed's is another row's too."""
        growing = [row for row, _ in feeds if row.computed == len(row.slots)]
        for row, slot in zip(growing, self._take(len(growing)), strict=True):
            row.slots.append(slot)
        order = np.lexsort(([-row.fed for row, _ in feeds], [len(new) != 1 for _, new in feeds]))
        ordered = [feeds[index] for index in order]
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_slots = np.empty(len(feeds), np.int64)
        for index, (row, tokens) in zip(order, ordered, strict=True):
            start = row.fed
            row.fed = row.computed = start + len(tokens)
            ids += tokens
            positions += range(start, row.fed)
            slots += row.slots[start : row.fed]
            last_slots[index] = row.slots[row.fed - 1]
        rows, counts = [row for row, _ in ordered], [len(tokens) for _, tokens in ordered]
        inputs, runs = np.array([ids, positions, slots, positions]), []
        inputs[3] += np.repeat([row.shift for row in rows], counts)
        if any(row.images and row.fed - len(new) < row.images[-1].end for row, new in ordered):
            runs = [Run(row.fed - len(new), row.fed, row.images) for row, new in ordered]
        return Batch(rows, counts, inputs, runs), last_slots

    def _take(self, count: int) -> list[int]:
        while (lacking := count - self._cache.empty) > 0:
            self._prefix_cache.drop(lacking)
        return self._cache.take(count)

    def _free_if_idle(self) -> None:
        is_idle = not (self._rows or self._prefix_cache)
        if is_idle and self._causal_lm.device.type == "cpu" and self._cache.touched > _IDLE_TOKENS:
            self._cache.clear()


def _common_length(first: Ints, second: Ints) -> int:
    overlap = min(len(first), len(second))
    differences = np.flatnonzero(first[:overlap] != second[:overlap])
    return int(differences[0]) if len(differences) else overlap
