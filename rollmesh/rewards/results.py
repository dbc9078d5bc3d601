"""Reads what a reward function returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from rollmesh.limits import MAX_REWARD


@dataclass(frozen=True)
class Score:
    reward: float | None
    components: dict[str, float] = field(default_factory=dict)
    error: str = ""


def read_result(result: Any, key: str) -> Score:
    components = {}
    if isinstance(result, Mapping):
        if key not in result:
            raise ValueError(f"the result has no {key!r}; its keys are {list(result)}")
        numbers = {str(name): _number(value) for name, value in result.items() if name != key}
        components = {name: value for name, value in numbers.items() if value is not None}
        result = result[key]
    if result is None:
        return Score(None, components)
    reward = _number(result)
    if reward is None:
        raise ValueError(
            f"a reward is a finite number, a dict with {key!r}, or None; got {result!r:.80}"
        )
    return Score(reward, components)


def read_group_result(result: Any, key: str, sample_count: int) -> list[Score]:
    if isinstance(result, str | bytes | Mapping) or not hasattr(result, "__len__"):
        raise ValueError(f"a group reward returns a list; got {result!r:.80}")
    if len(result) != sample_count:
        raise ValueError(f"the group has {sample_count} samples, but got {len(result)} results")
    return [read_result(item, key) for item in result]


def is_usable(number: float) -> bool:
    """False for NaN too."""
    return abs(number) <= MAX_REWARD


def _number(value: Any) -> float | None:
    """Takes numpy's and torch's scalars too."""
    if isinstance(value, str | bytes) or not isinstance(value, SupportsFloat):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        # An array of several values, for one.
        return None
    return number if is_usable(number) else None
