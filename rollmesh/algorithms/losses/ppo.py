"""The PPO loss."""

from torch import Tensor

from rollmesh.algorithms.losses.ratios import clipped_surrogate, ratio
from rollmesh.algorithms.types import LossInput


def ppo(batch: LossInput) -> Tensor:
    """PPO's clip against the policy that sampled the token."""
    return clipped_surrogate(ratio(batch.logprobs, batch.behaviour_logprobs), batch)
