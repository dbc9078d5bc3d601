"""The loss. Every back end and every rank computes it here."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor

from rollmesh.config.schema import AlgorithmSection
from rollmesh_trainer.rows import Row
from rollmesh_trainer.scoring import Scores, per_token

# exp() of a larger difference would make the gradient infinite, even behind a clip.
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tally:
    """Sums over tokens, which add up over micro-batches and ranks; and the largest gap."""

    loss: float = 0.0
    tokens: int = 0
    entropy: float = 0.0
    gap: float = 0.0
    behaviour_kl: float = 0.0
    largest_gap: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        *sums, _ = (a + b for a, b in zip(astuple(self), astuple(other), strict=True))
        # Unlike `max`, this keeps a NaN.
        return Tally(*sums, float(np.maximum(self.largest_gap, other.largest_gap)))  # type: ignore[call-arg]


def policy_loss(
    rows: Sequence[Row], scores: Scores, algorithm: AlgorithmSection
) -> tuple[Tensor, Tally]:
    """The share of an update's loss that falls to these rows."""
    logprobs, device = scores.logprobs, scores.logprobs.device
    behaviour = torch.from_numpy(np.concatenate([r.behaviour_logprobs for r in rows])).to(device)
    proximal = logprobs.detach()
    if earlier := [row.proximal_logprobs for row in rows if row.proximal_logprobs is not None]:
        proximal = torch.from_numpy(np.concatenate(earlier)).to(device)
    advantages = per_token([row.advantage for row in rows], rows, device)
    losses = decoupled_ppo(logprobs, proximal, behaviour, advantages, algorithm)
    loss = (losses * per_token([row.loss_share for row in rows], rows, device)).sum()

    log_ratios = (proximal - behaviour).double()
    return loss, Tally(
        loss=float(loss.detach()),
        tokens=len(logprobs),
        entropy=float(scores.entropies.detach().sum()),
        gap=float(log_ratios.abs().sum()),
        # Both policies are normalised on one support, so this estimator (k3) has no bias.
        behaviour_kl=float((log_ratios.expm1() - log_ratios).sum()),
        largest_gap=float(log_ratios.abs().max()),
    )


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
