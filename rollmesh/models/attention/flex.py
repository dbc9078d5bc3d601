"""Attention over a prefix tree as one FlexAttention call, once a probe has shown that it works."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rollmesh.errors import first_line
from rollmesh.models.attention.cuda import BlockedKernel, PlannedKernel
from rollmesh.models.prefix_tree import Ints, PrefixTree

log = logging.getLogger(__name__)

_TILE = 128
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.03}
# The lengths of a prompt and of its responses, and a window. They give full, partial and empty
# tiles, and a last tile that is whole in one tree and not in the other.
_PROBES = [((300, 290, 50), None), ((140, 420, 7, 150), 300)]
# Past its default of 8 variants of a function, torch would refuse to compile another.
_MOST_VARIANTS = 64


class HeadShape(NamedTuple):
    """What a layer's attention is compiled for."""

    query_heads: int
    key_heads: int
    key_size: int
    value_size: int
    scale: float


class FlexKernel:
    """A `SparseKernel` that torch compiles on first use."""

    def __init__(self, backend: str = "inductor") -> None:
        self._compiled = torch.compile(_flex, dynamic=True, fullgraph=True, backend=backend)

    def plan(self, tree: PrefixTree, window: int | None, device: torch.device) -> PlannedKernel:
        return partial(self._attend, tile_mask(tree, window, device))

    def _attend(
        self, mask: BlockMask, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        # One layout and no autocast, since each variant would be compiled anew.
        query, key, value = map(_by_token, (query, key, value))
        with (
            torch.autocast(query.device.type, enabled=False),
            torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS),
        ):
            return self._compiled(query, key, value, mask, scale)


def _by_token(heads: Tensor) -> Tensor:
    """The same [1, heads, tokens, size], with each token's heads together in memory."""
    return heads[0].transpose(0, 1).contiguous()[None].transpose(1, 2)


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Tensor:
    if not torch.compiler.is_compiling():
        # Uncompiled, FlexAttention stores all the scores.
        raise RuntimeError("torch.compile is turned off")
    output = flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output


def tile_mask(tree: PrefixTree, window: int | None, device: torch.device) -> BlockMask:
    """The tree's mask, from each tile's extremes. torch's own builder tests every pair of nodes."""
    padded = tree.padded(_TILE)
    ends, positions = padded.ends.reshape(-1, _TILE), padded.positions.reshape(-1, _TILE)
    reach = window or len(tree)
    # Rows are tiles of queries, and columns are tiles of keys.
    starts = np.arange(0, len(padded), _TILE)
    first_queries = starts[:, None]
    touched = (starts <= first_queries) & (first_queries < ends.max(1))
    touched &= positions.min(1)[:, None] - positions.max(1) < reach
    full = (starts < first_queries) & (first_queries + _TILE <= ends.min(1))
    full &= positions.max(1)[:, None] - positions.min(1) < reach

    def placed(ints: Ints) -> Tensor:
        return torch.from_numpy(ints).to(device, torch.int32)

    def listed(tiles: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        order = np.argsort(~tiles, axis=1, kind="stable")
        return placed(tiles.sum(1))[None, None], placed(order)[None, None]

    limits = (placed(x) for x in (padded.ends, padded.positions, padded.positions + reach))
    return BlockMask.from_kv_blocks(
        *listed(touched & ~full),
        *listed(full),
        BLOCK_SIZE=_TILE,
        mask_mod=_visibility(*limits),
        seq_lengths=(len(tree), len(tree)),
    )


def _visibility(ends: Tensor, positions: Tensor, horizons: Tensor) -> Callable[..., Tensor]:
    """The window is in a tensor, since each number would need a kernel of its own."""

    def is_visible(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < horizons[key])

    return is_visible


def if_correct(
    kernel: FlexKernel, shapes: Collection[HeadShape], dtype: torch.dtype, device: torch.device
) -> FlexKernel | None:
    """The kernel if its outputs and gradients equal the plain kernel's, and else a warning."""
    try:
        gaps = [_gap(kernel, s, *probe, dtype, device) for s in shapes for probe in _PROBES]
    except Exception as error:  # noqa: BLE001 - whatever the compiler raises, the kernel is unusable
        obstacle = first_line(error)
    else:
        if all(gap <= _TOLERANCE[dtype] for gap in gaps):
            return kernel
        obstacle = f"it differs from plain attention by {np.max(gaps):.1%}"
    log.warning("FlexAttention is not used, so shared prefixes train more slowly: %s", obstacle)
    return None


def _gap(
    kernel: FlexKernel,
    shape: HeadShape,
    lengths: tuple[int, ...],
    window: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> float:
    """The largest relative error, among the outputs with and without a gradient and the latter."""
    prompt, *responses = (np.full(length, token) for token, length in enumerate(lengths))
    tree = PrefixTree.of([np.concatenate([prompt, response]) for response in responses])
    generator = torch.Generator().manual_seed(0)

    def random(heads: int, size: int) -> Tensor:
        return torch.randn(1, heads, len(tree), size, generator=generator).to(device, dtype)

    query_heads, key_heads, key_size, value_size, scale = shape
    sizes = (query_heads, key_size), (key_heads, key_size), (key_heads, value_size)
    query, key, value = inputs = [random(*size).requires_grad_() for size in sizes]
    upstream = random(query_heads, value_size)

    def results(attend: PlannedKernel) -> list[Tensor]:
        with torch.no_grad():
            alone = attend(query, key, value, scale)
        with torch.enable_grad():
            output = attend(query, key, value, scale)
        return [alone, output.detach(), *torch.autograd.grad(output, inputs, upstream)]

    actual = results(kernel.plan(tree, window, device))
    expected = results(BlockedKernel(tree, np.arange(len(tree)), window, device))
    errors = [
        (ours.float() - plain.float()).norm() / plain.float().norm()
        for ours, plain in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())
