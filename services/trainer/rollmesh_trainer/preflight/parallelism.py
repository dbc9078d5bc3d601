"""Whether a model suits the job, and the layout that it asks for. It imports no torch."""

from dataclasses import dataclass
from typing import Any, Self

from rollmesh.config.resolve import ResolvedTrainer, RunConfig
from rollmesh.errors import InputError
from rollmesh.models.quantization import require_unquantized
from rollmesh.models.rope import check_rope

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
    # The token whose embedding gets no gradient from being read.
    padding: int | None
    norm_epsilon: float
    is_tied: bool
    # For each layer, the reach of its sliding window.
    windows: tuple[int | None, ...]
    experts: int | None
    experts_per_token: int
    normalises_top_k: bool

    @classmethod
    def of(cls, model_config: Any) -> Self:
        facts = _facts(model_config)
        _require_supported(facts)
        layers, padding = facts["num_hidden_layers"], facts["pad_token_id"]
        kinds = facts.get("layer_types") or ["sliding_attention"] * layers
        window = facts.get("sliding_window")
        return cls(
            model_type=facts["model_type"],
            layers=layers,
            hidden=facts["hidden_size"],
            heads=facts["num_attention_heads"],
            key_value_heads=facts["num_key_value_heads"],
            head_size=facts.get("head_dim") or facts["hidden_size"] // facts["num_attention_heads"],
            intermediate=facts.get("moe_intermediate_size") or facts["intermediate_size"],
            vocabulary=facts["vocab_size"],
            padding=None if padding is None else padding % facts["vocab_size"],
            norm_epsilon=facts["rms_norm_eps"],
            is_tied=facts["tie_word_embeddings"],
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            experts=facts.get("num_local_experts") or facts.get("num_experts"),
            experts_per_token=facts.get("num_experts_per_tok", 1),
            normalises_top_k=facts.get("norm_topk_prob", True),
        )


def check_layout(config: RunConfig, model_config: Any) -> None:
    require_trainable(config.model.source, model_config)
    check_rope(config, model_config)
    heads = model_config.get_text_config().to_dict().get("num_attention_heads", 0)
    _require_split("rollout.tensor_parallel", config.rollout.tensor_parallel, heads, "heads")
    check_megatron_layout(config.trainer, model_config, may_be_dense=False)


def require_trainable(source: str, model_config: Any) -> None:
    require_unquantized(source, model_config)
    if not model_config.get_text_config().to_dict().get("is_causal", True):
        raise InputError(f"model.name: {source} is not a causal model: it has is_causal = false")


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


def _facts(model_config: Any) -> dict[str, Any]:
    """Without the keys of other families, which config.json may have and transformers ignores."""
    if model_config.model_type not in _MEGATRON_TYPES:
        raise _unsupported(f"a {model_config.model_type} model, only {', '.join(_MEGATRON_TYPES)}")
    known = {*type(model_config)().to_dict(), "head_dim"}
    return {key: value for key, value in model_config.to_dict().items() if key in known}


def _require_supported(facts: dict[str, Any]) -> None:
    rope = facts.get("rope_parameters") or {}
    is_mixed = facts.get("mlp_only_layers") or facts.get("decoder_sparse_step", 1) != 1
    obstacles = {
        f"the activation {facts.get('hidden_act')}": facts.get("hidden_act") != "silu",
        "attention_bias or mlp_bias": facts.get("attention_bias") or facts.get("mlp_bias"),
        f"the RoPE type {rope.get('rope_type')}": rope.get("rope_type") not in _ROPE_TYPES,
        "dense layers among those with experts": is_mixed,
        "one expert for each token, with a normalised weight": (
            facts.get("num_experts_per_tok") == 1 and facts.get("norm_topk_prob", True)
        ),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise _unsupported(obstacle)


def _unsupported(obstacle: str) -> InputError:
    return InputError(f'trainer.backend = "megatron" does not take {obstacle}; "fsdp" may')
