"""The advantage of REINFORCE leave-one-out."""

from rollmesh.algorithms.advantages.baseline import subtract_mean
from rollmesh.algorithms.types import AdvantageInput


def rloo(batch: AdvantageInput) -> list[list[float]]:
    """Each reward less the mean of the others in its group."""
    return [
        [centered * len(rewards) / max(1, len(rewards) - 1) for centered in subtract_mean(rewards)]
        for rewards in batch.rewards
    ]
