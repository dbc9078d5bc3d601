"""GRPO's advantage."""

import statistics

from rollmesh.algorithms.advantages.baseline import subtract_mean
from rollmesh.algorithms.types import AdvantageInput

_EPSILON = 1e-6


def grpo(batch: AdvantageInput) -> list[list[float]]:
    """Each reward less its group's mean, over the group's standard deviation."""
    return [_standardize(rewards) for rewards in batch.rewards]


def _standardize(rewards: list[float]) -> list[float]:
    deviation = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [centered / (deviation + _EPSILON) for centered in subtract_mean(rewards)]
