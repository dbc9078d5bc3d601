"""Attention over a prefix tree on a GPU, in memory that is linear in the tree's size."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rollmesh.models.attention.blocks import block_mask, query_blocks
from rollmesh.models.prefix_tree import Ints, PrefixTree

_BLOCK_SIZE = 1024
# The causal kernel takes whole sequences, so it computes a shared prefix again for each.
_MOST_REPEATED = 0.1
# Below this many tokens, launching a kernel costs more than running it.
_SHORT = 256


class PlannedKernel(Protocol):
    """Attention over one tree, with one window."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All tensors are [1, heads, tokens, size]."""


class SparseKernel(Protocol):
    """A kernel that takes a whole tree in one call, and skips what its mask hides."""

    def plan(self, tree: PrefixTree, window: int | None, device: torch.device) -> PlannedKernel:
        """The kernel for every layer that has this window."""


class CudaTreeAttention:
    """An `Attention` that picks, for each window, the kernel that suits the tree."""

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        query_nodes: Ints | None = None,
        sparse: SparseKernel | None = None,
    ) -> None:
        self._tree = tree
        self._device = device
        self._query_nodes = np.arange(len(tree)) if query_nodes is None else query_nodes
        self._sparse = sparse
        self._kernels: dict[int | None, PlannedKernel] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        # Under autocast, a float32 rotation leaves queries and keys wider than the values.
        query, key = query.to(value.dtype), key.to(value.dtype)
        return self.kernel(window)(query, key, value, scale)

    def kernel(self, window: int | None) -> PlannedKernel:
        """The kernel for the layers with this window."""
        if window not in self._kernels:
            self._kernels[window] = self._choose(window)
        return self._kernels[window]

    def _choose(self, window: int | None) -> PlannedKernel:
        tree, device = self._tree, self._device
        if len(self._query_nodes) == len(tree):
            lengths = tree.positions[tree.leaves] + 1
            fits_window = window is None or lengths.max() <= window
            if tree.is_chain and fits_window:
                return CausalKernel(tree, device)
            if self._sparse and len(tree) >= _SHORT:
                return self._sparse.plan(tree, window, device)
            shares_little = lengths.sum() <= (1 + _MOST_REPEATED) * len(tree)
            if fits_window and shares_little and lengths.mean() >= _SHORT:
                return CausalKernel(tree, device)
        return BlockedKernel(tree, self._query_nodes, window, device)


class CausalKernel:
    """One call of the causal kernel for each sequence of the tree.

    Several are recomputed in the backward pass, or their outputs would be kept both apart and
    joined.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._device = device
        self._paths = [np.flatnonzero(tree.ends[: leaf + 1] > leaf) for leaf in tree.leaves]
        # Each path ends in the nodes that no earlier one has.
        self._own_counts: list[int] = np.diff(tree.leaves, prepend=-1).tolist()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if len(self._paths) == 1:
            return _attend(query, key, value, None, scale)
        return _recomputed(self._attend_paths, query, key, value, scale)

    def _attend_paths(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        lengths = [len(path) for path in self._paths]
        inputs = (x.index_select(2, self._nodes).split(lengths, 2) for x in (query, key, value))
        outputs = [
            _attend(queries, keys, values, None, scale)[:, :, -own:]
            for own, queries, keys, values in zip(self._own_counts, *inputs, strict=True)
        ]
        return torch.cat(outputs, dim=2)

    @cached_property
    def _nodes(self) -> Tensor:
        return torch.from_numpy(np.concatenate(self._paths)).to(self._device)


class BlockedKernel:
    """Masked attention, a block of queries at a time. It takes any tree, and compiles nothing.

    Each block is recomputed in the backward pass. Kept, the blocks' masks and copies of keys would
    grow with the square of the length.
    """

    def __init__(
        self, tree: PrefixTree, query_nodes: Ints, window: int | None, device: torch.device
    ) -> None:
        def placed(ints: Ints) -> Tensor:
            return torch.from_numpy(ints).to(device)

        self._ends, self._positions = placed(tree.ends), placed(tree.positions)
        self._window = window
        self._blocks = [
            (placed(queries), placed(keys))
            for queries, keys in query_blocks(tree, query_nodes, _BLOCK_SIZE, window)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        outputs = [
            _recomputed(self._attend_block, queries, key, value, scale, *nodes)
            for queries, nodes in zip(query.split(_BLOCK_SIZE, dim=2), self._blocks, strict=True)
        ]
        return torch.cat(outputs, dim=2)

    def _attend_block(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, queries: Tensor, keys: Tensor
    ) -> Tensor:
        mask = block_mask(self._ends, self._positions, queries, keys, self._window)
        return _attend(query, key.index_select(2, keys), value.index_select(2, keys), mask, scale)


def _recomputed(work: Callable[..., Tensor], *inputs: object) -> Tensor:
    output: Tensor = checkpoint(work, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Causal attention, if there is no mask."""
    # No dropout, causal, and with grouped heads.
    for_flash = SDPAParams(query, key, value, None, 0.0, True, True)
    if mask is not None or (query.is_cuda and not can_use_flash_attention(for_flash)):
        # The memory-efficient kernel has no grouped heads, and torch would store all the scores.
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    is_grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    )
