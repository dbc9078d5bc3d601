"""Attention over a prefix tree, plugged into transformers' attention interface."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollmesh.models.cpu.attention import Block, attend_in_blocks
from rollmesh.models.prefix_tree import Ints, PrefixTree

IMPLEMENTATION = "rollmesh"
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias")


class Attention(Protocol):
    """What a packed forward pass calls in place of the model's own attention."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Called once for each layer, in order. All tensors are [1, heads, tokens, size]."""


class TreeAttention:
    """Attention in which each node of a prefix tree sees its ancestors.

    Queries go in blocks. In depth-first order a block needs only its own keys and those of its
    first node's ancestors, so the cost does not grow with the square of the tree's size.
    """

    def __init__(
        self, tree: PrefixTree, device: torch.device, query_nodes: Ints | None = None
    ) -> None:
        """`query_nodes` lists in order the nodes that have a query, if not all of them do."""
        self._tree = tree
        self._query_nodes = (
            torch.arange(len(tree)) if query_nodes is None else torch.from_numpy(query_nodes)
        )
        self._device = device
        self._block_size = 64 if device.type == "cpu" else 1024
        self._blocks: dict[int | None, list[Block]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if self._device.type == "cuda":
            # Its memory-efficient kernel, which float32 and masks need, has no grouped heads.
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
            return self._attend(query, key, value, scale, window)
        with torch.autocast("cpu", enabled=False):
            # The kernel takes no values of another size than the keys.
            if self._is_causal(window) or value.shape[-1] != key.shape[-1]:
                output = self._attend(widened(query), widened(key), widened(value), scale, window)
            else:
                output = attend_in_blocks(query, key, value, self._plan(window), scale)
        return output.to(value.dtype)

    def _is_causal(self, window: int | None) -> bool:
        is_square = self._tree.is_chain and len(self._query_nodes) == len(self._tree)
        return is_square and (window is None or len(self._tree) <= window)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        options: dict[str, Any] = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
        if self._is_causal(window):
            return scaled_dot_product_attention(query, key, value, is_causal=True, **options)
        outputs = [
            scaled_dot_product_attention(
                queries, key.index_select(2, seen), value.index_select(2, seen), mask, **options
            )
            for queries, (_, seen, mask) in zip(
                query.split(self._block_size, dim=2), self._plan(window), strict=True
            )
        ]
        return torch.cat(outputs, dim=2)

    def _plan(self, window: int | None) -> list[Block]:
        if window not in self._blocks:
            starts = range(0, len(self._query_nodes), self._block_size)
            self._blocks[window] = [
                self._plan_block(slice(start, start + self._block_size), window) for start in starts
            ]
        return self._blocks[window]

    def _plan_block(self, rows: slice, window: int | None) -> Block:
        queries = self._query_nodes[rows]
        ends, positions = torch.from_numpy(self._tree.ends), torch.from_numpy(self._tree.positions)
        seen = (ends[: int(queries[-1]) + 1] > queries[0]).nonzero()[:, 0]
        visible = (seen <= queries[:, None]) & (queries[:, None] < ends[seen])
        if window is not None:
            visible &= positions[queries, None] - positions[seen] < window
            needed = visible.any(dim=0)
            seen, visible = seen[needed], visible[:, needed]
        return rows, seen.to(self._device), visible.to(self._device)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 if it is on a CPU, where that makes small products faster."""
    return tensor.float() if tensor.is_cpu else tensor


def register() -> None:
    """Make `IMPLEMENTATION` an attention implementation that transformers accepts."""
    AttentionInterface.register(IMPLEMENTATION, _attend)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rollmesh_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """The attention to use arrives as an argument of the model's forward pass."""
    unsupported = [name for name in _UNSUPPORTED_ARGUMENTS if arguments.get(name) is not None]
    if unsupported or attention_mask is not None:
        raise ValueError(f"its attention uses {', '.join(unsupported) or 'a mask of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = rollmesh_attention(query, key, value, scale, sliding_window)
    return output.transpose(1, 2).contiguous(), None
