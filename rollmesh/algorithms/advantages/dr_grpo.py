"""Dr. GRPO's advantage."""

from rollmesh.algorithms.advantages.baseline import subtract_mean
from rollmesh.algorithms.types import AdvantageInput


def dr_grpo(batch: AdvantageInput) -> list[list[float]]:
    """Each reward less its group's mean."""
    return [subtract_mean(rewards) for rewards in batch.rewards]
