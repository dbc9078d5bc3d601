"""Our own convention: `function(sample)`, or `function(samples)` for a group."""

from collections.abc import Sequence
from typing import Any

from rollmesh.rewards.adapters.base import Adapter, Arguments, LoadedReward, RewardInput


def _arguments(reward: LoadedReward, inputs: Sequence[RewardInput]) -> Arguments:
    lists: list[list[Any]] = [[each.sample for each in inputs]]
    if reward.is_built_in:
        lists.append([each.context for each in inputs])
    return Arguments(lists if reward.is_group else [one for (one,) in lists], {}, reward.kwargs)


ADAPTER = Adapter(_arguments, "sample{s}")
