"""REINFORCE++'s advantage, with a group baseline."""

import math
from itertools import chain

from rollmesh.algorithms.advantages.baseline import subtract_mean
from rollmesh.algorithms.types import AdvantageInput

_VARIANCE_EPSILON = 1e-8


def reinforce_pp(batch: AdvantageInput) -> list[list[float]]:
    """Each reward less its group's mean, whitened over all the sampled tokens of the step."""
    centered = [subtract_mean(rewards) for rewards in batch.rewards]
    weighted = list(zip(chain(*centered), chain(*batch.lengths), strict=True))
    tokens = sum(length for _, length in weighted)
    mean = math.fsum(value * length for value, length in weighted) / max(1, tokens)
    squares = math.fsum((value - mean) ** 2 * length for value, length in weighted)
    deviation = math.sqrt(squares / max(1, tokens - 1) + _VARIANCE_EPSILON)
    return [[(value - mean) / deviation for value in group] for group in centered]
