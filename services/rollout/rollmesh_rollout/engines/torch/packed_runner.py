"""Decodes all rows and prefills all new prompts in one forward pass.

A prompt's keys and values are stored once, however many rows continue it. A new prompt that
begins much like another shares that prefix: it reads it in the other's cache, and holds its own
suffix as if it had sampled it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollmesh.generation.model_input import ModelInput
from rollmesh.models.attention.tree import tree_attention, widened
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.prefix_tree import Ints, PrefixTree
from rollmesh_rollout.engines.torch.decode_attention import DecodeAttention
from rollmesh_rollout.engines.torch.kv_cache import PaddedCache
from rollmesh_rollout.engines.torch.model_runner import Prefill
from rollmesh_rollout.engines.torch.prefix_cache import PrefixCache

# Every row's response is padded to the longest, so a prompt's own suffix must be short.
_MAX_SUFFIX_TOKENS = 256


@dataclass(eq=False, slots=True)
class _Prompt:
    """A prompt whose keys and values are in the batch's cache."""

    prefix_keys: Ints
    is_shareable: bool
    cache_row: int = -1


@dataclass(frozen=True, slots=True)
class _Row:
    """One sequence that is being decoded."""

    prompt: _Prompt
    # How much of the prompt is this row's: all of it, unless it only shares a prefix.
    prompt_length: int
    # The tokens after that which have been fed to the model, and where they are cached.
    length: int
    cache_row: int | None


class PackedRunner:
    """A `ModelRunner` that batches all rows, for models that support packing."""

    shares_prompts = True

    def __init__(self, causal_lm: CausalLM, prefix_tokens: int) -> None:
        self._causal_lm = causal_lm
        self._prefix_cache = PrefixCache(prefix_tokens)
        self.clear()

    def clear(self) -> None:
        self._rows: list[_Row] = []
        self.places: Sequence[Sequence[int] | Ints] = []
        self._prompts = PaddedCache()
        self._responses = PaddedCache()

    def advance(
        self, parents: Sequence[int], tokens: Sequence[int], prompts: Sequence[Prefill]
    ) -> Tensor:
        rows = self._continue_rows([self._rows[parent] for parent in parents])
        keys = [np.array(prompt.input.prefix_keys, np.int64) for prompt in prompts]
        fresh = self._start_rows(rows, keys, [prompt.is_shared for prompt in prompts])
        self._rows = rows + fresh
        cached_prompts = self._arrange_prompts()

        # The pass takes the decoding rows in the order of their cache, then the prompts' tree.
        self.places = [[row.cache_row or 0] for row in rows]
        order = np.argsort([row.cache_row or 0 for row in rows]).tolist()
        ids = [np.array([tokens[i] for i in order], np.int64)]
        positions = [
            np.array([rows[i].prompt_length + rows[i].length - 1 for i in order], np.int64)
        ]
        device = self._causal_lm.device
        decode = None
        if rows:
            spans = [(r.prompt.cache_row, r.prompt_length, r.length) for r in rows]
            decode = DecodeAttention(np.array(spans)[order], cached_prompts, device)
        prefill = None
        if prompts:
            sequences = [np.array(prompt.input.token_ids, np.int64) for prompt in prompts]
            tree = PrefixTree.of(sequences, keys)
            slots = [self._prefix_cache.match(prompt.reusable_keys) for prompt in prompts]
            prefill = _PrefillPass(tree, fresh, slots, device)
            ids.append(tree.tokens[prefill.computed])
            positions.append(tree.positions[prefill.computed])
            self.places = [*self.places, *(len(rows) + places for places in prefill.places)]

        layers = itertools.count()
        has_responses = any(row.cache_row is not None for row in self._rows)

        def attend(
            query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
        ) -> Tensor:
            layer, results, dtype = next(layers), [], value.dtype
            query, key, value = widened(query), widened(key), widened(value)
            prompt_cache = self._prompts.layer(layer, key, value)
            response_cache = self._responses.layer(layer, key, value) if has_responses else []
            if decode:
                first = [
                    tensor[0, :, : len(rows)].transpose(0, 1) for tensor in (query, key, value)
                ]
                results.append(decode.attend(first, prompt_cache, response_cache, scale, window))
            if prefill:
                rest = [tensor[:, :, len(rows) :] for tensor in (query, key, value)]
                cached = self._prefix_cache.tensors[2 * layer : 2 * layer + 2]
                caches = prompt_cache, response_cache
                results.append(prefill.attend(rest, caches, cached, scale, window))
            return (results[0] if len(results) == 1 else torch.cat(results, dim=2)).to(dtype)

        hidden_states = self._causal_lm.forward(
            np.concatenate(ids), np.concatenate(positions), attend
        )
        last = hidden_states[[int(places[-1]) for places in self.places]]
        logits: Tensor = self._causal_lm.model.get_output_embeddings()(last)
        return logits.float()

    def uncached_tokens(self, prompt: Prefill) -> int:
        return len(prompt.input) - len(self._prefix_cache.match(prompt.reusable_keys))

    def cache_prefix(self, row: int, fed: ModelInput) -> None:
        prompt, response_row = self._rows[row].prompt, self._rows[row].cache_row

        def read(start: int, end: int) -> list[Tensor]:
            split = self._rows[row].prompt_length
            first = self._prompts.read(prompt.cache_row, min(start, split), min(end, split))
            if response_row is None or end <= split:
                return first
            rest = self._responses.read(response_row, max(start - split, 0), end - split)
            return [torch.cat(pair, dim=1) for pair in zip(first, rest, strict=True)]

        self._prefix_cache.add(fed.prefix_keys, read)

    def reset_prefix_cache(self) -> None:
        self._prefix_cache.clear()
        for row in self._rows:
            row.prompt.is_shareable = False

    def _continue_rows(self, parents: list[_Row]) -> list[_Row]:
        longest = max((parent.length + 1 for parent in parents), default=0)
        cache_rows = self._responses.arrange([parent.cache_row for parent in parents], longest)
        return [
            _Row(parent.prompt, parent.prompt_length, parent.length + 1, cache_row)
            for parent, cache_row in zip(parents, cache_rows, strict=True)
        ]

    def _start_rows(self, rows: list[_Row], all_keys: list[Ints], shared: list[bool]) -> list[_Row]:
        """A row for each new prompt, on a prefix of a running one where that saves enough."""
        shareable = list(dict.fromkeys(row.prompt for row in rows if row.prompt.is_shareable))
        fresh, response_rows = [], len(rows)
        for keys, is_shared in zip(all_keys, shared, strict=True):
            common = {
                other: _common_length(other.prefix_keys, keys) for other in shareable if is_shared
            }
            shared_length = max(common.values(), default=0)
            if len(keys) - shared_length <= min(shared_length, _MAX_SUFFIX_TOKENS):
                fresh.append(
                    _Row(
                        max(common, key=common.__getitem__),
                        shared_length,
                        len(keys) - shared_length,
                        response_rows,
                    )
                )
                response_rows += 1
            else:
                fresh.append(_Row(_Prompt(keys, is_shared), len(keys), 0, None))
                shareable += [fresh[-1].prompt] * is_shared
        if sharing := response_rows - len(rows):
            # The rows that decode keep their places, and those that share a prefix follow.
            longest = max(row.length for row in rows + fresh)
            self._responses.arrange([*range(len(rows)), *[None] * sharing], longest)
        return fresh

    def _arrange_prompts(self) -> int:
        prompts = list(dict.fromkeys(row.prompt for row in self._rows))
        sources = [None if prompt.cache_row < 0 else prompt.cache_row for prompt in prompts]
        cache_rows = self._prompts.arrange(
            sources, max(len(prompt.prefix_keys) for prompt in prompts)
        )
        for prompt, cache_row in zip(prompts, cache_rows, strict=True):
            prompt.cache_row = cache_row
        return len(prompts)


def _common_length(first: Ints, second: Ints) -> int:
    overlap = min(len(first), len(second))
    differences = np.flatnonzero(first[:overlap] != second[:overlap])
    return int(differences[0]) if len(differences) else overlap


class _PrefillPass:
    """The new prompts' part of a pass: the nodes of their tree that the prefix cache lacks."""

    def __init__(
        self, tree: PrefixTree, rows: list[_Row], slots: list[list[int]], device: torch.device
    ) -> None:
        """`slots` says for each prompt where its first tokens lie in the prefix cache."""
        slot_of = np.zeros(len(tree), np.int64)
        for path, its_slots in zip(tree.paths, slots, strict=True):
            slot_of[path[: len(its_slots)]] = its_slots
        tails = [path[len(its) :] for path, its in zip(tree.paths, slots, strict=True)]
        self.computed = np.unique(np.concatenate(tails))
        self.places = [np.searchsorted(self.computed, tail) for tail in tails]
        self._reuses = len(self.computed) < len(tree)
        self._attention = tree_attention(tree, device, self.computed if self._reuses else None)
        self._slots = torch.from_numpy(slot_of).to(device)
        self._computed = torch.from_numpy(self.computed).to(device)
        to_prompts, to_responses = [], []
        for row, path in zip(rows, tree.paths, strict=True):
            if row.cache_row is None:
                to_prompts.append(_copies(path, row.prompt.cache_row))
            else:
                to_responses.append(_copies(path[row.prompt_length :], row.cache_row))
        self._copies = [
            torch.from_numpy(np.concatenate(parts, axis=1)).to(device) if parts else None
            for parts in (to_prompts, to_responses)
        ]

    def attend(
        self,
        inputs: list[Tensor],
        caches: tuple[list[Tensor], list[Tensor]],
        cached: list[Tensor],
        scale: float,
        window: int | None,
    ) -> Tensor:
        query, key, value = inputs
        if self._reuses:
            key, value = (
                stored.index_select(1, self._slots).index_copy_(1, self._computed, new[0])[None]
                for stored, new in zip(cached, (key, value), strict=True)
            )
        for cache, copies in zip(caches, self._copies, strict=True):
            if copies is not None:
                nodes, rows, places = copies
                for stored, new in zip(cache, (key, value), strict=True):
                    stored[rows, :, places] = new[0].transpose(0, 1)[nodes]
        return self._attention(query, key, value, scale, window)


def _copies(nodes: Ints, cache_row: int) -> Ints:
    """Each node, with the row and the place in a cache that it goes to."""
    return np.stack([nodes, np.full_like(nodes, cache_row), np.arange(len(nodes))])
