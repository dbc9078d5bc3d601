"""The keys of `[[eval]]`."""

from pydantic import Field

from rollmesh.config.sections.agent import EvalAgentSection
from rollmesh.config.sections.data import Selection
from rollmesh.config.sections.reward import EvalRewardSection
from rollmesh.config.sections.sampling import SamplingSection
from rollmesh.config.types import Count, Paths


class EvalSection(Selection):
    # The name becomes a folder, and a part of a `--set` key.
    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    path: Paths
    every: Count | None = None
    pass_reward: float = 1.0
    sampling: SamplingSection
    reward: EvalRewardSection
    agent: EvalAgentSection | None = None
