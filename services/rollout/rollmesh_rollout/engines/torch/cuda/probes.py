"""Start-up probes: the kernels and the graphs are used only if they equal the plain path."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollmesh.errors import first_line
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.prefix_tree import Ints
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh_rollout.engines.torch.cuda.graphs import DecodeGraphs
from rollmesh_rollout.engines.torch.cuda.passes import (
    Forward,
    Kernel,
    KernelPasses,
    Layout,
    tiles_of,
)
from rollmesh_rollout.engines.torch.kv_cache import Batch, KVCache, PackedRow
from rollmesh_rollout.engines.torch.plain_attention import PlainAttention
from rollmesh_rollout.engines.torch.transfers import padded, to_device
from rollmesh_rollout.engines.torch.weights import Products

log = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.03}
# Through all layers, two orders of rounding drift further apart.
_LAYERS_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1}
# Each row's length and its new tokens: several splits and one, several tiles, and a cached prefix.
_ROWS = [(600, 1), (3, 1), (290, 150), (5, 5)]

# What a fast path gave, and what the plain one did.
Pairs = Iterator[tuple[Tensor, Tensor]]


def proven_passes(
    causal_lm: CausalLM, routing: RoutingReplay | None, max_rows: int, products: Products
) -> KernelPasses | None:
    """Passes with each fast path that works here, or None if the kernel does not."""
    tolerance = _TOLERANCE[causal_lm.model.dtype]
    if obstacle := _obstacle(lambda: _kernel_pairs(causal_lm, load_kernel()), tolerance):
        log.warning("Triton attention is not used, so sampling is much slower: %s", obstacle)
        return None
    passes, used = KernelPasses(causal_lm, load_kernel()), ["Triton attention"]
    if causal_lm.fused_llama:
        first, last = (partial(_layer_pairs, causal_lm, products, last=x) for x in (False, True))
        drift = _LAYERS_TOLERANCE[causal_lm.model.dtype]
        if obstacle := _obstacle(first, tolerance) or _obstacle(last, drift):
            log.warning("the fused layer is not used, so decoding is slower: %s", obstacle)
        else:
            passes.forward = load_layers(products)
            used.append("fused layers")
    # A recurrent state moves with every step, which a graph cannot follow.
    if not causal_lm.is_hybrid:
        passes.graphs = DecodeGraphs(max_rows, causal_lm.device)
        if obstacle := _obstacle(lambda: _graph_pairs(causal_lm, passes, routing), tolerance):
            log.warning("CUDA graph replay is not used, so decoding is slower: %s", obstacle)
            passes.graphs = None
        else:
            used.append("CUDA graphs")
    log.info("decoding with %s", ", ".join(used))
    passes.clear()
    return passes


def load_kernel() -> Kernel:
    """The Triton kernel. Triton comes only with torch's builds for GPUs."""
    from rollmesh_rollout.engines.torch.cuda.kernel import attend

    return attend


def load_layers(products: Products) -> Forward:
    """The forward pass of Llama and its kin, in Triton."""
    from rollmesh_rollout.engines.torch.cuda.llama import forward

    return partial(forward, products)


def _obstacle(pairs: Callable[[], Pairs], tolerance: float) -> str | None:
    try:
        for fast, plain in pairs():
            gap = float((fast.float() - plain.float()).norm() / plain.float().norm())
            if not gap <= tolerance:
                return f"it differs from the plain path by {gap:.1%}"
    except Exception as error:  # noqa: BLE001 - whatever the compiler or the driver raises
        return first_line(error)
    return None


def _kernel_pairs(causal_lm: CausalLM, kernel: Kernel) -> Pairs:
    """Each row's attention over random heads, for each kind of layer that the model has."""
    device, generator = causal_lm.device, torch.Generator().manual_seed(0)
    lengths, counts = map(list, zip(*_ROWS, strict=True))
    slots = torch.randperm(sum(lengths), generator=generator).split(lengths)
    batch = _batch([PackedRow(array("q", its.tolist()), len(its)) for its in slots], counts, 0)
    table = padded([row.slots for row in batch.rows], 0).astype(np.int32)
    places = table, np.arange(len(counts)).repeat(counts), batch.inputs[1]
    table_there, lines, positions = (to_device(ints, device) for ints in places)
    layout = Layout(table_there, lines, positions, batch.decoding, tiles_of(batch, device))
    kinds: dict[object, tuple[Sequence[Tensor], tuple[float, int | None, Tensor | None]]] = {}

    def observe(
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kind = query.shape, keys.shape, values.shape, scale, window, sinks is None
        kinds[kind] = (query, keys, values), (scale, window, sinks)
        return query.new_zeros(*query.shape[:2], values.shape[2])

    zeros = torch.zeros(batch.inputs.shape, dtype=torch.int64, device=device)
    KVCache(sum(lengths)).forward(causal_lm, zeros, observe)
    plain = PlainAttention(batch, device)
    for like, settings in kinds.values():
        query, keys, values = (torch.randn(x.shape, generator=generator).to(x) for x in like)
        fast = kernel(layout, query, keys, values, *settings)
        expected = plain(query.float(), keys.float(), values.float(), *settings)
        yield from zip(fast.split(counts), expected.split(counts), strict=True)


def _layer_pairs(causal_lm: CausalLM, products: Products, *, last: bool) -> Pairs:
    """A prefill's last hidden states, or else its first layer's keys and values."""
    count, vocabulary = 12, len(causal_lm.model.get_input_embeddings().weight)
    row = PackedRow(array("q", range(1, 1 + count)), count)
    batch = _batch([row], [count], vocabulary // 32 * np.arange(3, 3 + count))
    # Far apart, so that the slow rotations count too.
    batch.inputs[3] *= causal_lm.model.config.max_position_embeddings // count
    results = []
    for forward in (load_layers(products), KVCache.forward):
        cache = KVCache(1 + count)
        hidden, _ = KernelPasses(causal_lm, load_kernel(), forward).run(cache, batch, None)
        results.append([hidden] if last else [stored[1:] for stored in cache.layer(0, [])])
    yield from zip(*results, strict=True)


def _graph_pairs(causal_lm: CausalLM, passes: KernelPasses, routing: RoutingReplay | None) -> Pairs:
    """Two steps of each size: the one that is captured, and another that is only replayed."""
    assert passes.graphs
    plain = KernelPasses(causal_lm, load_kernel(), passes.forward)
    caches = [KVCache(1 + 2 * passes.graphs.sizes[-1]) for _ in range(2)]
    vocabulary = len(causal_lm.model.get_input_embeddings().weight)
    for size in passes.graphs.sizes:
        rows = [PackedRow(array("q", [2 * row + 1, 2 * row + 2]), 0) for row in range(size)]
        for position in range(2):
            for row in rows:
                row.fed += 1
            ids = (vocabulary // 4 + position + 2 * np.arange(size)) % (vocabulary // 2)
            batch = _batch(rows, [1] * size, ids)
            # A pass that waits for the device has control flow that a graph cannot hold. That is
            # best found out here, since a capture that fails is hard to recover from.
            torch.cuda.set_sync_debug_mode("error")
            try:
                expected, _ = plain.run(caches[0], batch, routing)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            yield passes.run(caches[1], batch, routing)[0], expected


def _batch(rows: Sequence[PackedRow], counts: list[int], ids: Ints | int) -> Batch:
    new = [
        (row, place)
        for row, count in zip(rows, counts, strict=True)
        for place in range(row.fed - count, row.fed)
    ]
    inputs = np.array([(0, place, row.slots[place], place) for row, place in new]).T.copy()
    inputs[0] = ids
    return Batch(rows, counts, inputs)
