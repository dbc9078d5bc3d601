"""RoPE whose frequencies depend on the length of the sequence. It imports no torch.

`longrope` has one set for sequences up to a switch, and another for every position of longer ones.
`dynamic` changes them with each token past `max_position_embeddings`.
"""

from dataclasses import dataclass
from typing import Any

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError


@dataclass(frozen=True)
class RopeLimit:
    """The length past which a sequence could not be trained as it was sampled."""

    tokens: int
    reason: str


def longrope_switch(model_config: Any) -> int | None:
    """The most tokens that get the short frequencies."""
    ropes = _ropes(model_config, "longrope")
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=None)


def rope_limit(config: RunConfig, model_config: Any) -> RopeLimit | None:
    """The limit that a model's RoPE sets on this job's sequences, if any."""
    if _ropes(model_config, "dynamic"):
        tokens = model_config.get_text_config().max_position_embeddings
        return RopeLimit(tokens, "past which its dynamic rope scaling changes with every token")
    # SGLang keeps the old cache at the switch, and switches all requests of a batch together.
    switch = longrope_switch(model_config)
    if switch and not config.rollout.engine_spec.exact_rope_scaling:
        return RopeLimit(switch, 'past which its longrope needs rollout.engine = "torch"')
    return None


def check_rope(config: RunConfig, model_config: Any) -> None:
    """Refuses what no choice of prompts could keep within the limit."""
    # With `alpha`, as in Hunyuan, both sides use one fixed base.
    is_scaled = [r["factor"] != 1 and not r.get("alpha") for r in _ropes(model_config, "dynamic")]
    if not config.rollout.engine_spec.exact_rope_scaling and any(is_scaled):
        raise InputError(
            f'model.name: rollout.engine = "{config.rollout.engine}" applies dynamic rope scaling '
            "to short sequences too, and the trainer does not; take the scaling out of its "
            'config.json, or set rollout.engine = "torch"'
        )
    if (limit := rope_limit(config, model_config)) is None:
        return
    context = model_config.get_text_config().max_position_embeddings
    for prefix, sampling, agent in (
        ("", config.sampling, config.agent),
        *((f"eval.{each.name}.", each.sampling, each.agent) for each in config.eval),
    ):
        if sampling.max_new_tokens >= limit.tokens:
            raise InputError(
                f"{prefix}sampling.max_new_tokens leaves a prompt none of the model's "
                f"{limit.tokens} tokens, {limit.reason}"
            )
        if agent and min(agent.max_total_tokens or context, context) > limit.tokens:
            raise InputError(
                f"{prefix}agent.max_total_tokens must be set to at most the model's "
                f"{limit.tokens} tokens, {limit.reason}"
            )


def _ropes(model_config: Any, kind: str) -> list[dict[str, Any]]:
    """A model has one set of parameters, or one for each type of layer."""
    outer = model_config.get_text_config().to_dict().get("rope_parameters") or {}
    sets = [outer, *outer.values()]
    return [each for each in sets if isinstance(each, dict) and each.get("rope_type") == kind]
