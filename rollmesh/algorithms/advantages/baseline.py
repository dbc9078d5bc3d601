"""The baseline that the built-in estimators share: the mean reward of a group."""

import statistics
from collections.abc import Sequence


def is_flat(rewards: Sequence[float]) -> bool:
    """Whether a group's rewards have no variance."""
    return len(set(rewards)) <= 1


def subtract_mean(rewards: Sequence[float]) -> list[float]:
    """Each reward less the group's mean."""
    # A flat group gets exactly 0, though the mean of equal floats can be off in the last bit.
    mean = rewards[0] if is_flat(rewards) else statistics.fmean(rewards)
    return [reward - mean for reward in rewards]
