"""Whether a model fits the layout that the config asks for. It imports no torch."""

from dataclasses import dataclass
from typing import Any, Self

from rollmesh.config.resolve import ResolvedTrainer, RunConfig
from rollmesh.errors import InputError

_MEGATRON_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral")
_ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Architecture:
    """What the Megatron back end reads from a transformers config."""

    model_type: str
    layers: int
    hidden: int
    heads: int
    key_value_heads: int
    head_size: int
    # Of the dense MLP, or of one expert.
    intermediate: int
    vocabulary: int
    norm_epsilon: float
    is_tied: bool
    # For each layer, the reach of its sliding window.
    windows: tuple[int | None, ...]
    experts: int | None
    experts_per_token: int
    normalises_top_k: bool

    @classmethod
    def of(cls, model_config: Any) -> Self:
        facts: dict[str, Any] = model_config.to_dict()
        _require_supported(facts)
        layers = facts["num_hidden_layers"]
        kinds = facts.get("layer_types") or ["sliding_attention"] * layers
        window = None if facts["model_type"] == "llama" else facts.get("sliding_window")
        return cls(
            model_type=facts["model_type"],
            layers=layers,
            hidden=facts["hidden_size"],
            heads=facts["num_attention_heads"],
            key_value_heads=facts["num_key_value_heads"],
            head_size=facts.get("head_dim") or facts["hidden_size"] // facts["num_attention_heads"],
            intermediate=facts.get("moe_intermediate_size") or facts["intermediate_size"],
            vocabulary=facts["vocab_size"],
            norm_epsilon=facts["rms_norm_eps"],
            is_tied=facts["tie_word_embeddings"],
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            experts=facts.get("num_local_experts") or facts.get("num_experts"),
            experts_per_token=facts.get("num_experts_per_tok", 1),
            normalises_top_k=facts.get("norm_topk_prob", True),
        )


def check_layout(config: RunConfig, model_config: Any) -> None:
    heads = model_config.get_text_config().to_dict().get("num_attention_heads", 0)
    _require_split("rollout.tensor_parallel", config.rollout.tensor_parallel, heads, "heads")
    check_megatron_layout(config.trainer, model_config, may_be_dense=False)


def check_megatron_layout(
    trainer: ResolvedTrainer, model_config: Any, *, may_be_dense: bool
) -> None:
    """`may_be_dense`: also with `expert_parallel`, as the teacher of a model with experts may."""
    if trainer.backend != "megatron":
        return
    model = Architecture.of(model_config)
    if model.experts is None and trainer.expert_parallel > 1 and not may_be_dense:
        raise InputError(
            f"trainer.expert_parallel needs experts, and a {model.model_type} has none"
        )
    for key, size, count, what in (
        ("tensor_parallel", trainer.tensor_parallel, model.key_value_heads, "key-value heads"),
        (
            "tensor_parallel",
            trainer.tensor_parallel,
            0 if model.experts else model.intermediate,
            "MLP units",
        ),
        ("pipeline_parallel", trainer.pipeline_parallel, model.layers, "layers"),
        ("expert_parallel", trainer.expert_parallel, model.experts or 0, "experts"),
    ):
        _require_split(f"trainer.{key}", size, count, what)


def _require_split(key: str, size: int, count: int, what: str) -> None:
    if count % size:
        raise InputError(f"{key} is {size}, which does not divide the model's {count} {what}")


def _require_supported(facts: dict[str, Any]) -> None:
    rope = facts.get("rope_parameters") or {}
    is_mixed = facts.get("mlp_only_layers") or facts.get("decoder_sparse_step", 1) != 1
    obstacles = {
        f"a {facts['model_type']} model, only {', '.join(_MEGATRON_TYPES)}": (
            facts["model_type"] not in _MEGATRON_TYPES
        ),
        f"the activation {facts.get('hidden_act')}": facts.get("hidden_act") != "silu",
        "attention_bias or mlp_bias": facts.get("attention_bias") or facts.get("mlp_bias"),
        f"the RoPE type {rope.get('rope_type')}": rope.get("rope_type") not in _ROPE_TYPES,
        "dense layers among those with experts": is_mixed,
        "quantized weights": facts.get("quantization_config"),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(f'trainer.backend = "megatron" does not take {obstacle}; "fsdp" may')
