"""Blocks of attention on a CPU, computed in float32 but kept in the compute dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The kernel behind `scaled_dot_product_attention`, which would keep each block's copy of its keys.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

# A block's queries, the keys that it may see, and which of those each query does.
Block = tuple[slice, Tensor, Tensor]


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float
) -> Tensor:
    """Attention, one block of queries at a time. All tensors are [1, heads, tokens, size]."""
    output: Tensor = _InBlocks.apply(query, key, value, blocks, scale)  # type: ignore[no-untyped-call]
    return output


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
