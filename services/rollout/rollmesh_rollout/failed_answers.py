"""The scores of answers that failed by their own doing.

Left unscored, they would be left out of the loss, and nothing would teach the model to avoid them.
"""

from collections.abc import Mapping

from rollmesh.limits import MAX_REWARD
from rollmesh.v1 import generation_pb2 as pb

# How far below a flat group a failed answer lies: as far as a wrong answer below a right one.
_MARGIN = 1.0


def record_early_stops(group: pb.Group, causes: Mapping[int, str]) -> None:
    """Note why each of these episodes stopped early, once the reward has scored it as it stood."""
    for row in group.samples:
        if cause := causes.get(row.episode):
            row.takes_lowest |= not (row.HasField("reward") or row.reward_error)
            row.reward_error = "; ".join(filter(None, (cause, row.reward_error)))


def fill_in_lowest(group: pb.Group) -> None:
    """Give each failed answer its group's lowest reward, or less if the group would be flat.

    A group without any reward stays so, and a reward that never works thus still stops the run.
    """
    rewards = {row.reward for row in group.samples if row.HasField("reward")}
    if not rewards:
        return
    lowest = min(rewards) if len(rewards) > 1 else max(min(rewards) - _MARGIN, -MAX_REWARD)
    for row in group.samples:
        if row.takes_lowest:
            row.reward = lowest
