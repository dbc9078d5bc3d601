"""The policy losses and the sampled estimators of the KL. Each gives a value for every token."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollmesh.algorithms.types import LossInput

Loss = Callable[[LossInput], Tensor]

# exp() of a larger difference would make the gradient infinite, even behind a clip.
_MAX_LOG_RATIO = 20.0


def decoupled_ppo(batch: LossInput) -> Tensor:
    """PPO's clip against the trainer before this step, weighted for the age of the sample."""
    weight = ratio(batch.proximal_logprobs - batch.behaviour_logprobs)
    clipped = _clipped_loss(ratio(batch.logprobs - batch.proximal_logprobs), batch)
    return weight.clamp(max=batch.behaviour_weight_cap) * clipped


def ppo(batch: LossInput) -> Tensor:
    return _clipped_loss(ratio(batch.logprobs - batch.behaviour_logprobs), batch)


def gspo(batch: LossInput) -> Tensor:
    """PPO's clip on one ratio for each sample: the geometric mean of its tokens'."""
    logprobs, samples = batch.logprobs, batch.sample_index
    lengths = samples.bincount()
    log_ratios = logprobs.detach() - batch.behaviour_logprobs
    means = logprobs.new_zeros(len(lengths)).index_add(0, samples, log_ratios) / lengths
    # Each token takes its own gradient, so this holds for advantages that differ by token too.
    return _clipped_loss(ratio(means[samples] + logprobs - logprobs.detach()), batch)


def cispo(batch: LossInput) -> Tensor:
    """The weight is clipped and not the update, so no token loses its gradient."""
    weight = _clip(ratio(batch.logprobs.detach() - batch.behaviour_logprobs), batch)
    return -weight * batch.advantages * batch.logprobs


LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (decoupled_ppo, ppo, gspo, cispo)}


def sampled_kl(estimator: str, logprobs: Tensor, proximal: Tensor, reference: Tensor) -> Tensor:
    difference = _bounded(logprobs - reference)
    if estimator == "k2":
        return difference.square() / 2
    estimate = difference if estimator == "k1" else (-difference).expm1() + difference
    # Without the ratio, k1's gradient would average 0, and k3's be that of the opposite KL.
    return ratio(logprobs - proximal) * estimate


def ratio(log_ratio: Tensor) -> Tensor:
    return _bounded(log_ratio).exp()


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _clip(ratios: Tensor, batch: LossInput) -> Tensor:
    return ratios.clamp(1 - batch.clip_low, 1 + batch.clip_high)


def _clipped_loss(ratios: Tensor, batch: LossInput) -> Tensor:
    return torch.maximum(-batch.advantages * ratios, -batch.advantages * _clip(ratios, batch))
