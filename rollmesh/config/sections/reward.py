"""The keys of `[reward]`, and of an evaluation's reward."""

from typing import Any

from pydantic import Field, model_validator

from rollmesh.generation.settings import (
    MAX_REWARD_PARTS,
    OnError,
    Retries,
    Reward,
    RewardMode,
    RewardPart,
    RewardStyle,
    Seconds,
)
from rollmesh.rewards.registry import BUILT_INS, JUDGE, is_remote

NO_REWARD = "none"


class PartSection(RewardPart):
    # The name becomes a component, and a part of a `--set` key.
    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    weight: float = Field(default=1.0, ge=-1e6, le=1e6)
    mode: RewardMode = "per_sample"
    style: RewardStyle = "native"
    kwargs: dict[str, Any] = Field(default_factory=dict)
    key: str = "score"
    headers_env: dict[str, str] = Field(default_factory=dict)


class EvalRewardSection(Reward):
    mode: RewardMode = "per_sample"
    style: RewardStyle = "native"
    kwargs: dict[str, Any] = Field(default_factory=dict)
    key: str = "score"
    headers_env: dict[str, str] = Field(default_factory=dict)
    # Not strict, as the validator below hands on a list.
    parts: tuple[PartSection, ...] = Field(default=(), max_length=MAX_REWARD_PARTS, strict=False)
    timeout_s: Seconds = 30.0
    retries: Retries = 2
    on_error: OnError = "lowest"

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_follows(cls, table: Any) -> Any:
        """After this each part states all its settings, and nothing derives them again."""
        if not isinstance(table, dict):
            return table
        if (parts := table.get("parts")) and isinstance(parts, list):
            return {"function": ""} | table | {"parts": [_complete(p, table) for p in parts]}
        return _with_mode(table)


class RewardSection(EvalRewardSection):
    max_concurrent: int = Field(default=4, ge=1, le=1024)


def _complete(part: Any, reward: dict[str, Any]) -> Any:
    """A part takes from its reward's table the keys that apply to it and that it leaves out."""
    if not (isinstance(part, dict) and isinstance(function := part.get("function"), str)):
        return part
    shared = ["headers_env"] if is_remote(function) else []
    if function not in BUILT_INS:
        shared += ["mode"] if function == JUDGE else ["mode", "style", "key"]
    return _with_mode({name: reward[name] for name in shared if name in reward} | part)


def _with_mode(table: dict[str, Any]) -> dict[str, Any]:
    """TRL calls a function on a batch, and the function may compare the batch's members."""
    return {"mode": "group"} | table if table.get("style") == "trl" else table
