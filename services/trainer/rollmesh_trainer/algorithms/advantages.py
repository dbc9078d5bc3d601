"""Gives a step's groups to an advantage estimator, and its results to their samples."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rollmesh.algorithms.types import AdvantageInput, Advantages
from rollmesh.generation.groups import episode_indices
from rollmesh.v1 import generation_pb2 as pb

# One number for all of a sample's sampled tokens, or one for each.
Advantage = float | NDArray[np.float64]
# For each group, that of each sample. None leaves a sample out of the loss.
BatchAdvantages = list[list[Advantage | None]]


def compute_advantages(
    groups: Sequence[pb.Group], estimator: Callable[[AdvantageInput], Advantages]
) -> BatchAdvantages:
    """The advantage of each sample, and None for an unscored one.

    An episode whose history forked has several samples, and the estimator sees them as one.
    """
    advantages: BatchAdvantages = [[None] * len(group.samples) for group in groups]
    lengths = [[sum(sample.loss_mask) for sample in group.samples] for group in groups]
    # For each group that has any, its scored episodes, each as the indices of its samples.
    scored = {
        g: episodes
        for g, group in enumerate(groups)
        if (
            episodes := [
                e for e in episode_indices(group) if group.samples[e[0]].HasField("reward")
            ]
        )
    }
    if not scored:
        return advantages
    batch = AdvantageInput(
        rewards=[[groups[g].samples[e[0]].reward for e in scored[g]] for g in scored],
        lengths=[[sum(lengths[g][i] for i in e) for e in scored[g]] for g in scored],
    )
    for g, estimates in zip(scored, estimator(batch), strict=True):
        for episode, estimate in zip(scored[g], estimates, strict=True):
            parts = _split(estimate, [lengths[g][i] for i in episode])
            for i, part in zip(episode, parts, strict=True):
                advantages[g][i] = part
    return advantages


def _split(estimate: float | Sequence[float], lengths: list[int]) -> Sequence[Advantage]:
    """An episode's advantage, for each of its samples."""
    if isinstance(estimate, int | float):
        return [estimate] * len(lengths)
    return np.split(np.array(estimate, np.float64), np.cumsum(lengths[:-1]))
