"""How many tokens a model can read, by its config."""

from typing import Any

# llama3 and longrope come with a length that is scaled already. Past the declared length, dynamic
# changes its frequencies with each token, which no single pass of the trainer can score.
_STRETCHING_ROPES = ("yarn", "linear")


def context_length(config: Any) -> int | None:
    """The context length in a text model's config, or None if it has no limit.

    RoPE scaling counts as in vLLM, but never shortens what the config declares.
    """
    declared: int | None = getattr(config, "max_position_embeddings", None)
    ropes = getattr(config, "rope_parameters", None) or {}
    # Gemma 3 declares the scaled length, though its scaling is linear.
    if declared is None or "gemma3" in config.model_type:
        return declared
    lengths = [declared]
    # There is one table, or one for each kind of layer.
    for rope in (ropes, *ropes.values()):
        if isinstance(rope, dict) and rope.get("rope_type") in _STRETCHING_ROPES:
            original = rope.get("original_max_position_embeddings") or declared
            lengths.append(int(original * (rope.get("factor") or 1)))
    return max(lengths)
