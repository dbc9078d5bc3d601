"""The keys of `[sampling]`."""

from rollmesh.generation.settings import GroupSize, Sampling, Temperature


class SamplingSection(Sampling):
    group_size: GroupSize = 8
    temperature: Temperature = 1.0
