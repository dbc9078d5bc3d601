"""Attention over a prefix tree on a CPU, computed in float32 but kept in the compute dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rollmesh.models.attention.blocks import block_mask, query_blocks
from rollmesh.models.prefix_tree import Ints, PrefixTree

# The kernel behind `scaled_dot_product_attention`, which would keep each block's copy of its keys.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_ROWS = 64

# A block's queries, the keys that it may see, and which of those each query does.
Block = tuple[slice, Tensor, Tensor]


class CpuTreeAttention:
    """An `Attention` that takes the queries in small blocks."""

    def __init__(self, tree: PrefixTree, query_nodes: Ints | None = None) -> None:
        self._tree = tree
        self._query_nodes = np.arange(len(tree)) if query_nodes is None else query_nodes
        self._blocks: dict[int | None, list[Block]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            # The kernel takes no values of another size than the keys.
            if self._is_causal(window) or value.shape[-1] != key.shape[-1]:
                output = self._attend(query.float(), key.float(), value.float(), scale, window)
            else:
                output = _InBlocks.apply(query, key, value, self._plan(window), scale)  # type: ignore[no-untyped-call]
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
                query[:, :, rows], _taken(key, seen), _taken(value, seen), mask, **options
            )
            for rows, seen, mask in self._plan(window)
        ]
        return torch.cat(outputs, dim=2)

    def _plan(self, window: int | None) -> list[Block]:
        if window not in self._blocks:
            tree, blocks = self._tree, []
            ends, positions = torch.from_numpy(tree.ends), torch.from_numpy(tree.positions)
            for index, nodes in enumerate(query_blocks(tree, self._query_nodes, _ROWS, window)):
                queries, keys = map(torch.from_numpy, nodes)
                rows = slice(index * _ROWS, (index + 1) * _ROWS)
                blocks.append((rows, keys, block_mask(ends, positions, queries, keys, window)))
            self._blocks[window] = blocks
        return self._blocks[window]


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Sequence[Block],
        scale: float,
    ) -> Tensor:
        queries, keys, values = query.float(), key.float(), value.float()
        output, log_sums = _by_token(query), []
        for rows, seen, mask in blocks:
            inputs = queries[:, :, rows], _taken(keys, seen), _taken(values, seen)
            output[:, :, rows], log_sum = _FORWARD(*inputs, attn_mask=_additive(mask), scale=scale)
            log_sums.append(log_sum)
        context.blocks, context.scale = blocks, scale
        context.save_for_backward(query, key, value, output, *log_sums)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *log_sums = context.saved_tensors
        queries, keys, values, outputs, gradients = (
            tensor.float() for tensor in (query, key, value, output, gradient)
        )
        grad_query = _by_token(query)
        grad_key, grad_value = _by_token(keys).zero_(), _by_token(values).zero_()
        for (rows, seen, mask), log_sum in zip(context.blocks, log_sums, strict=True):
            grad_query[:, :, rows], *parts = _BACKWARD(
                *(gradients[:, :, rows], queries[:, :, rows]),
                *(_taken(keys, seen), _taken(values, seen), outputs[:, :, rows], log_sum),
                dropout_p=0.0,
                is_causal=False,
                attn_mask=_additive(mask),
                scale=context.scale,
            )
            for total, part in zip((grad_key, grad_value), parts, strict=True):
                total[0].transpose(0, 1).index_add_(0, seen, part[0].transpose(0, 1))
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None, None


def _additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


def _by_token(like: Tensor) -> Tensor:
    """An empty tensor of that shape, in which each token's heads lie together."""
    _, heads, tokens, size = like.shape
    return like.new_empty(1, tokens, heads, size).transpose(1, 2)


def _taken(tensor: Tensor, tokens: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1).index_select(0, tokens).transpose(0, 1)[None]
