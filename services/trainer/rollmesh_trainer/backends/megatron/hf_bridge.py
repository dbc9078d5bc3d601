"""Where each of a rank's Megatron parameters lies in the Hugging Face tensors."""

from typing import Any

from megatron.core import parallel_state

from rollmesh_trainer.checkpoint.shards import RowSlice
from rollmesh_trainer.preflight.parallelism import Architecture

_EMBEDDING = "model.embed_tokens.weight"
# What every tensor-parallel rank holds whole. Transformer Engine fuses two norms into linears.
_UNSPLIT = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}


def place(
    name: str, shape: tuple[int, ...], model: Any, architecture: Architecture
) -> tuple[list[RowSlice], bool]:
    """A parameter's bands from top to bottom, and whether another rank answers for them."""
    part, rows = parallel_state.get_tensor_model_parallel_rank(), shape[0]
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        is_copy = name == "output_layer.weight" and architecture.is_tied
        whole = "lm_head.weight" if name == "output_layer.weight" and not is_copy else _EMBEDDING
        real_rows = min(rows, architecture.vocabulary - part * rows)
        return [RowSlice(whole, real_rows, part * rows)], is_copy
    if name == "decoder.final_layernorm.weight":
        return [RowSlice("model.norm.weight", rows)], part > 0

    index, inner = name.removeprefix("decoder.layers.").split(".", 1)
    # The index starts again on each stage of a pipeline.
    layer = model.decoder.layers[int(index)]
    prefix = f"model.layers.{layer.layer_number - 1}."
    if inner in _UNSPLIT:
        return [RowSlice(prefix + _UNSPLIT[inner], rows)], part > 0
    bands = _split_bands(inner, shape, part, layer, architecture)
    return [RowSlice(prefix + b.name, b.rows, b.row, b.column) for b in bands], False


def _split_bands(
    name: str, shape: tuple[int, ...], part: int, layer: Any, model: Architecture
) -> list[RowSlice]:
    rows, half, columns_before = shape[0], shape[0] // 2, part * shape[-1]
    match name.split("."):
        case ["self_attention", "linear_qkv", kind]:
            # For each key-value head: its query heads, its key and its value.
            size = model.head_size
            sizes = {"q": size * model.heads // model.key_value_heads, "k": size, "v": size}
            groups = rows // sum(sizes.values())
            return [
                RowSlice(f"self_attn.{letter}_proj.{kind}", count, group * count)
                for group in range(part * groups, (part + 1) * groups)
                for letter, count in sizes.items()
            ]
        case ["self_attention", "linear_proj", "weight"]:
            return [RowSlice("self_attn.o_proj.weight", rows, 0, columns_before)]
        case ["mlp", "linear_fc1", "weight"]:
            return [
                RowSlice(f"mlp.{kind}_proj.weight", half, part * half) for kind in ("gate", "up")
            ]
        case ["mlp", "linear_fc2", "weight"]:
            return [RowSlice("mlp.down_proj.weight", rows, 0, columns_before)]
        case ["mlp", "experts", "local_experts", local, linear, "weight"]:
            fused = "gate_up_proj" if linear == "linear_fc1" else "down_proj"
            expert = layer.mlp.local_expert_indices[int(local)]
            return [RowSlice(f"mlp.experts.{fused}", rows, expert * rows)]
    raise ValueError(f"Megatron's parameter {name} has no place in the Hugging Face model")
