"""From a group's rewards to its advantages."""

import statistics
from collections.abc import Sequence

from rollmesh.v1 import generation_pb2 as pb

_EPSILON = 1e-6


def is_flat(rewards: Sequence[float]) -> bool:
    return len(set(rewards)) <= 1


def grpo(rewards: Sequence[float]) -> list[float]:
    # Exactly 0, although the mean of equal floats can differ from them in the last bit.
    if is_flat(rewards):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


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


def group_advantages(group: pb.Group) -> list[float | None]:
    """One for each sample, and None for an unscored one."""
    rewards = episode_rewards(group)
    advantages = dict(zip(rewards, grpo(list(rewards.values())), strict=True))
    return [advantages.get(episode) for episode in episodes(group)]
