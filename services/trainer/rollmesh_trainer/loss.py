"""The loss of each token."""

import torch
from torch import Tensor

from rollmesh.config.schema import AlgorithmSection

# exp() of a larger difference would make the gradient infinite, even behind a clip.
_MAX_LOG_RATIO = 20.0


def decoupled_ppo(
    logprobs: Tensor,
    proximal: Tensor,
    behaviour: Tensor,
    advantages: Tensor,
    algorithm: AlgorithmSection,
) -> Tensor:
    """PPO's clip against the trainer before this step, weighted for the age of the sample."""
    ratio = _ratio(logprobs, proximal)
    clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    weight = _ratio(proximal, behaviour).clamp(max=algorithm.behaviour_weight_cap).detach()
    return weight * torch.maximum(-advantages * ratio, -advantages * clipped)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
