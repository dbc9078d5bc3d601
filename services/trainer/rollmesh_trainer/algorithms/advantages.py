"""From rewards to advantages."""

import math
import statistics
from collections.abc import Callable, Sequence

from rollmesh.v1 import generation_pb2 as pb

# From the rewards of one group's scored episodes, of which there is at least one.
Advantage = Callable[[Sequence[float]], list[float]]
# For each group, one for each sample. None leaves a sample out of the loss.
BatchAdvantages = list[list[float | None]]

_EPSILON = 1e-6
_VARIANCE_EPSILON = 1e-8


def is_flat(rewards: Sequence[float]) -> bool:
    return len(set(rewards)) <= 1


def dr_grpo(rewards: Sequence[float]) -> list[float]:
    # Exactly 0, although the mean of equal floats can differ from them in the last bit.
    mean = rewards[0] if is_flat(rewards) else statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def grpo(rewards: Sequence[float]) -> list[float]:
    deviation = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [centred / (deviation + _EPSILON) for centred in dr_grpo(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    """Each reward less the mean of the others."""
    count = len(rewards)
    return [centred * count / max(1, count - 1) for centred in dr_grpo(rewards)]


# REINFORCE++ then goes through `whiten`.
ADVANTAGES: dict[str, Advantage] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce_pp": dr_grpo,
}


def whiten(groups: Sequence[pb.Group], advantages: BatchAdvantages) -> BatchAdvantages:
    """To a mean of 0 and a deviation of 1 over all the batch's sampled tokens."""
    weighted = [
        (advantage, sum(sample.loss_mask))
        for group, of_group in zip(groups, advantages, strict=True)
        for sample, advantage in zip(group.samples, of_group, strict=True)
        if advantage is not None
    ]
    tokens = sum(length for _, length in weighted)
    mean = math.fsum(value * length for value, length in weighted) / max(1, tokens)
    squares = math.fsum((value - mean) ** 2 * length for value, length in weighted)
    deviation = math.sqrt(squares / max(1, tokens - 1) + _VARIANCE_EPSILON)
    return [
        [None if advantage is None else (advantage - mean) / deviation for advantage in of_group]
        for of_group in advantages
    ]


def episodes(group: pb.Group) -> list[tuple[bool, int]]:
    """A key for each sample, which the rows of one episode share."""
    return [
        (True, sample.episode) if sample.HasField("episode") else (False, index)
        for index, sample in enumerate(group.samples)
    ]


def episode_rewards(group: pb.Group) -> dict[tuple[bool, int], float]:
    """Each scored episode once, however many rows it has."""
    return {
        episode: sample.reward
        for episode, sample in zip(episodes(group), group.samples, strict=True)
        if sample.HasField("reward")
    }


def group_advantages(group: pb.Group, advantage: Advantage) -> list[float | None]:
    """One for each sample, and None for an unscored one."""
    rewards = episode_rewards(group)
    values = advantage(list(rewards.values())) if rewards else []
    by_episode = dict(zip(rewards, values, strict=True))
    return [by_episode.get(episode) for episode in episodes(group)]
