"""What a worker's operator allows a request to name."""

from collections.abc import Iterable

from rollmesh.errors import InvalidArgument
from rollmesh.generation.settings import Reward
from rollmesh.rewards.builtin import BUILT_INS


class ListedRewards:
    def __init__(self, rewards: Iterable[Reward]) -> None:
        self._names = {reward.function for reward in rewards} | BUILT_INS.keys()

    def require(self, reward: Reward) -> None:
        if reward.function not in self._names:
            raise InvalidArgument(
                f"reward.function {reward.function[:200]!r} is not one that this worker loaded: "
                + ", ".join(sorted(self._names))
            )
        if reward.function in BUILT_INS and reward.mode == "group":
            raise InvalidArgument(f"reward.mode: {reward.function} cannot be called as group")
