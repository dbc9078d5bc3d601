"""The keys of `[reward]`, and of an evaluation's reward."""

from typing import Any, Literal

from pydantic import Field

from rollmesh.generation.settings import OnError, Retries, Reward, RewardPart, Seconds

NO_REWARD = "none"


class EvalRewardSection(Reward):
    mode: Literal["per_sample", "group"] = "per_sample"
    style: Literal["native"] = "native"
    kwargs: dict[str, Any] = Field(default_factory=dict)
    key: str = "score"
    headers_env: dict[str, str] = Field(default_factory=dict)
    parts: tuple[RewardPart, ...] = ()
    timeout_s: Seconds = 30.0
    retries: Retries = 2
    on_error: OnError = "unscored"


class RewardSection(EvalRewardSection):
    max_concurrent: int = Field(default=4, ge=1, le=1024)
