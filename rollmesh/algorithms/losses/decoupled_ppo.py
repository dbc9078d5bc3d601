"""The decoupled PPO loss, for off-policy samples."""

from torch import Tensor

from rollmesh.algorithms.losses.ratios import clipped_surrogate, ratio
from rollmesh.algorithms.types import LossInput


def decoupled_ppo(batch: LossInput) -> Tensor:
    """PPO's clip against the proximal policy, with truncated importance sampling for the rest."""
    weight = ratio(batch.proximal_logprobs, batch.behaviour_logprobs)
    surrogate = clipped_surrogate(ratio(batch.logprobs, batch.proximal_logprobs), batch)
    return weight.clamp(max=batch.behaviour_weight_cap) * surrogate
