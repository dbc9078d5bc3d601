"""The calling conventions of reward functions, ours and other systems': `reward.style`."""

import inspect
from collections.abc import Sequence
from typing import Any

from rollmesh.rewards.adapters import areal, native, slime, trl, verl
from rollmesh.rewards.adapters.base import LoadedReward, RewardInput

ADAPTERS = {
    "native": native.ADAPTER,
    "trl": trl.ADAPTER,
    "verl": verl.ADAPTER,
    "slime": slime.ADAPTER,
    "areal": areal.ADAPTER,
}


def build_arguments(
    reward: LoadedReward, inputs: Sequence[RewardInput]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The positional and the keyword arguments that the function is called with."""
    positional, optional, required = ADAPTERS[reward.style].arguments(reward, inputs)
    if optional:
        parameters = inspect.signature(reward.function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        filled = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        optional = {
            name: value
            for name, value in optional.items()
            if (takes_any or name in parameters) and name not in filled[: len(positional)]
        }
    return positional, optional | required
