"""`FusedLlama`'s pass with Triton kernels between its linear layers."""

# Triton reads a kernel's annotations, and comes only with torch's builds for GPUs.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.recurrent import Mix
from rollmesh_rollout.engines.torch.kv_cache import CacheAttention, KVCache
from rollmesh_rollout.engines.torch.weights import Products

_SWIGLU_BLOCK = 1024


def forward(
    products: Products,
    cache: KVCache,
    causal_lm: CausalLM,
    inputs: Tensor,
    attention: CacheAttention,
    mix: Mix | None = None,
) -> Tensor:
    """`KVCache.forward`, for a model that has a `fused_llama`."""
    assert causal_lm.fused_llama
    config, base = causal_lm.model.config, causal_lm.model.base_model
    ids, _, slots, positions = inputs[:4]
    stream = base.embed_tokens(ids).float()
    cos, sin = (each.contiguous() for each in base.rotary_emb(stream, positions[None]))
    (count, width), size, epsilon = stream.shape, cos.shape[-1], float(config.rms_norm_eps)
    key_heads, inner = config.num_key_value_heads, config.intermediate_size
    group, padded = config.num_attention_heads // key_heads, triton.next_power_of_2
    normed = torch.empty_like(stream, dtype=causal_lm.model.dtype)
    query, gated = normed.new_empty(count, group * key_heads, size), normed.new_empty(count, inner)
    like = [normed.new_empty(0, key_heads, size)] * 2

    def add_and_norm(change: Tensor | None, norm: Any) -> Tensor:
        _add_and_norm[(count,)](stream, change, norm.weight, normed, epsilon, width, padded(width))
        return normed

    change = None
    for index, layer in enumerate(base.layers):
        heads, mlp = layer.self_attn, layer.mlp
        norms: tuple[Tensor | None, ...] = None, None
        if config.model_type == "qwen3":
            norms = heads.q_norm.weight, heads.k_norm.weight
        qkv = products[heads.q_proj](add_and_norm(change, layer.input_layernorm))
        keys, values = cache.layer(index, like)
        _rotate_and_store[count, key_heads](
            *(qkv, *norms, cos, sin, slots, query, keys, values, epsilon),
            *(group, padded(group), size, padded(size)),
            num_warps=1,
        )
        window = causal_lm.fused_llama.windows[index]
        attended = attention(query, keys, values, heads.scaling, window, None).flatten(1)
        add_and_norm(products[heads.o_proj](attended), layer.post_attention_layernorm)
        gate_up = products[mlp.gate_proj](normed)
        _swiglu[count, triton.cdiv(inner, _SWIGLU_BLOCK)](gate_up, gated, inner, _SWIGLU_BLOCK)
        change = products[mlp.down_proj](gated)
    return add_and_norm(change, base.norm)


@triton.jit
def _add_and_norm(Stream, Change, Weight, Normed, epsilon, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Adds to one token's residual stream, and takes the RMSNorm of the sum."""
    across = tl.arange(0, WIDTH)
    places, exists = tl.program_id(0).to(tl.int64) * SIZE + across, across < SIZE
    hidden = tl.load(Stream + places, exists, 0.0)
    if Change is not None:
        hidden += tl.load(Change + places, exists, 0.0).to(tl.float32)
        tl.store(Stream + places, hidden, exists)
    hidden *= tl.rsqrt(tl.sum(hidden * hidden, 0) / SIZE + epsilon)
    tl.store(Normed + places, hidden * tl.load(Weight + across, exists).to(tl.float32), exists)


# Triton would compile a variant for each alignment of the slots.
@triton.jit(do_not_specialize=["Slots"])
def _rotate_and_store(
    Qkv, QueryNorm, KeyNorm, Cos, Sin, Slots, Query, Keys, Values, epsilon,
    GROUP: tl.constexpr, GROUP_WIDTH: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """For one token: a key head and its value go into the cache, and their queries to `Query`."""
    token, head, key_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    across, own = tl.arange(0, WIDTH)[None, :], tl.arange(0, GROUP_WIDTH)[:, None]
    exists, row = across < SIZE, Qkv + token * key_heads * (GROUP + 2) * SIZE
    cos = tl.load(Cos + token * SIZE + across, exists)
    sin = tl.load(Sin + token * SIZE + across, exists)
    sin = tl.where(across < SIZE // 2, -sin, sin)

    starts, is_query = (head * GROUP + own) * SIZE, exists & (own < GROUP)
    query = _rotated(row + starts, across, is_query, QueryNorm, cos, sin, epsilon, SIZE)
    tl.store(Query + token * key_heads * GROUP * SIZE + starts + across, query, is_query)
    row += (key_heads * GROUP + head) * SIZE
    stored = (tl.load(Slots + token) * key_heads + head) * SIZE + across
    tl.store(Keys + stored, _rotated(row, across, exists, KeyNorm, cos, sin, epsilon, SIZE), exists)
    tl.store(Values + stored, tl.load(row + key_heads * SIZE + across, exists), exists)


@triton.jit
def _rotated(Heads, across, exists, Norm, cos, signed_sin, epsilon, SIZE: tl.constexpr):
    opposite = (across + SIZE // 2) % SIZE
    heads = tl.load(Heads + across, exists, 0.0).to(tl.float32)
    rolled = tl.load(Heads + opposite, exists, 0.0).to(tl.float32)
    if Norm is not None:
        scales = tl.rsqrt(tl.sum(heads * heads, 1) / SIZE + epsilon)[:, None]
        heads *= scales * tl.load(Norm + across, across < SIZE).to(tl.float32)
        rolled *= scales * tl.load(Norm + opposite).to(tl.float32)
    return heads * cos + rolled * signed_sin


@triton.jit
def _swiglu(GateUp, Gated, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token, across = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(GateUp + 2 * token * SIZE + across, across < SIZE).to(tl.float32)
    up = tl.load(GateUp + (2 * token + 1) * SIZE + across, across < SIZE).to(tl.float32)
    tl.store(Gated + token * SIZE + across, gate * tl.sigmoid(gate) * up, across < SIZE)
