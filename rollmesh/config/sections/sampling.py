"""The keys of `[sampling]`."""

from rollmesh.generation.settings import GroupSize, Sampling, Temperature


class SamplingSection(Sampling):
    """How the responses to a prompt are sampled.

    Truncation applies in the order `top_k`, `top_p`, `min_p`, as in transformers, and turns the
    [sampling mask](../design/architecture.md#sampling-masks) on. A response also ends at the
    model's own end tokens.
    """

    group_size: GroupSize = 8
    temperature: Temperature = 1.0
