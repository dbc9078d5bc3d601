"""`FusedLlama`'s pass on a CPU, with the kernels of `llama.c` between its linear layers."""

from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.recurrent import Mix
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh_rollout.engines.torch.cpu.compiler import Kernels, compiled
from rollmesh_rollout.engines.torch.kv_cache import Batch, KVCache
from rollmesh_rollout.engines.torch.model_runner import Outputs
from rollmesh_rollout.engines.torch.weights import Products


class LlamaPasses:
    """`Passes` that read the cache where it lies, in the model's dtype."""

    def __init__(self, causal_lm: CausalLM, products: Products, kernels: Kernels) -> None:
        self._config, self._base = causal_lm.model.config, causal_lm.model.base_model
        self._dtype = causal_lm.model.dtype
        self._products, self._call = products, kernels.call
        assert causal_lm.fused_llama
        self._layers = list(zip(self._base.layers, causal_lm.fused_llama.windows, strict=True))

    def clear(self) -> None:
        """It keeps nothing between passes."""

    def run(
        self, cache: KVCache, batch: Batch, routing: RoutingReplay | None, mix: Mix | None = None
    ) -> Outputs:
        config, products, call = self._config, self._products, self._call
        ids, _, _, positions = batch.placed(torch.device("cpu"))
        stream = self._base.embed_tokens(ids).float()
        cos, sin = (each.contiguous() for each in self._base.rotary_emb(stream, positions[None]))
        count, size, epsilon = len(ids), cos.shape[-1], float(config.rms_norm_eps)
        normed, attended, gated = (
            torch.empty(count, width, dtype=self._dtype)
            for width in (
                config.hidden_size,
                config.num_attention_heads * size,
                config.intermediate_size,
            )
        )
        slots = [torch.empty(0, config.num_key_value_heads, size, dtype=self._dtype)] * 2
        layout = [*_slot_table(batch), cos, sin]

        def add_and_norm(change: Tensor | None, norm: Any) -> Tensor:
            call("add_and_norm", *stream.shape, stream, change, norm.weight, epsilon, normed)
            return normed

        change = None
        for index, (layer, window) in enumerate(self._layers):
            heads, mlp = layer.self_attn, layer.mlp
            norms: tuple[Tensor | None, ...] = None, None
            if config.model_type == "qwen3":
                norms = heads.q_norm.weight, heads.k_norm.weight
            qkv = products[heads.q_proj](add_and_norm(change, layer.input_layernorm))
            stored, settings = cache.layer(index, slots), (float(heads.scaling), window or 0)
            call("attend", count, *layout, qkv, *norms, epsilon, *settings, *stored, attended)
            add_and_norm(products[heads.o_proj](attended), layer.post_attention_layernorm)
            call("swiglu", *gated.shape, products[mlp.gate_proj](normed), gated)
            change = products[mlp.down_proj](gated)
        return add_and_norm(change, self._base.norm), None


def llama_passes(causal_lm: CausalLM, products: Products) -> LlamaPasses | None:
    """None for another kind of model or device, or without a compiler."""
    if not (causal_lm.fused_llama and causal_lm.device.type == "cpu"):
        return None
    model = causal_lm.model
    kernels = compiled(
        "llama.c",
        model.dtype,
        HEADS=model.config.num_attention_heads,
        KEY_HEADS=model.config.num_key_value_heads,
        SIZE=model.base_model.layers[0].self_attn.head_dim,
    )
    return LlamaPasses(causal_lm, products, kernels) if kernels else None


def _slot_table(batch: Batch) -> list[Tensor]:
    """All rows' slots, and for each token the places there of its row's first, and of its own."""
    table, starts = array("q"), []
    for row in batch.rows:
        starts.append(len(table))
        table += row.slots
    firsts = np.repeat(np.array(starts, np.int64), batch.counts)
    return list(map(torch.from_numpy, (np.asarray(table), firsts, firsts + batch.inputs[1])))
