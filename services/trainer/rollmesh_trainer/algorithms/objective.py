"""The sum of the loss's terms. Every back end and every rank computes it here."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollmesh.algorithms.types import LossInput
from rollmesh.config.resolve import RunConfig
from rollmesh_trainer.algorithms.logprobs import Scores, per_token
from rollmesh_trainer.algorithms.losses import Loss, sampled_kl
from rollmesh_trainer.batching.sequence import TrainSequence
from rollmesh_trainer.checks.agreement import TOKEN_CAP


@dataclass(frozen=True)
class LossStats:
    """Sums over tokens, which add up over micro-batches and ranks; and the largest gap."""

    loss: float = 0.0
    tokens: int = 0
    entropy: float = 0.0
    gap: float = 0.0
    behaviour_kl: float = 0.0
    reference_kl: float = 0.0
    teacher_kl: float = 0.0
    # The fields of a `Comparison`.
    fresh_tokens: int = 0
    fresh_gap: float = 0.0
    largest_gap: float = 0.0

    def __add__(self, other: "LossStats") -> "LossStats":
        *sums, _ = (a + b for a, b in zip(astuple(self), astuple(other), strict=True))
        # Unlike `max`, this keeps a NaN.
        return LossStats(*sums, float(np.maximum(self.largest_gap, other.largest_gap)))  # type: ignore[call-arg]


def share_of_loss(
    rows: Sequence[TrainSequence], scores: Scores, policy_loss: Loss, config: RunConfig
) -> tuple[Tensor, LossStats]:
    """The share of an update's loss that falls to these rows."""
    algorithm, teacher_coef = config.algorithm, config.teacher.coef if config.teacher else 0.0
    logprobs, device = scores.logprobs, scores.logprobs.device
    behaviour = torch.from_numpy(np.concatenate([r.behaviour_logprobs for r in rows])).to(device)
    proximal = _joined([row.proximal_logprobs for row in rows], device)
    proximal = logprobs.detach() if proximal is None else proximal
    advantages = per_token([row.advantage for row in rows], rows, device)
    reference_kl = teacher_kl = torch.zeros_like(behaviour)

    if (remote := _joined([row.teacher_logprobs for row in rows], device)) is not None:
        teacher_kl = proximal - remote
        advantages = advantages - teacher_coef * teacher_kl
    losses = policy_loss(
        LossInput(
            logprobs=logprobs,
            proximal_logprobs=proximal,
            behaviour_logprobs=behaviour,
            advantages=advantages,
            sample_index=per_token(range(len(rows)), rows, device).long(),
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            behaviour_weight_cap=algorithm.behaviour_weight_cap,
        )
    )
    if "teacher" in scores.against:
        teacher_kl = scores.against["teacher"].kl
        losses = losses + teacher_coef * teacher_kl
    if "reference" in scores.against:
        reference_kl, reference = scores.against["reference"]
        if algorithm.kl_estimator != "exact":
            reference_kl = sampled_kl(algorithm.kl_estimator, logprobs, proximal, reference)
        losses = losses + algorithm.kl_loss_coef * reference_kl
    if algorithm.entropy_coef:
        losses = losses - algorithm.entropy_coef * scores.entropies
    loss = (losses * per_token([row.loss_share for row in rows], rows, device)).sum()

    log_ratios = (proximal - behaviour).double()
    fresh = per_token([row.is_fresh for row in rows], rows, device).bool()
    capped_gaps = log_ratios.abs().nan_to_num(TOKEN_CAP).clamp(max=TOKEN_CAP)
    return loss, LossStats(
        loss=float(loss.detach()),
        tokens=len(logprobs),
        entropy=float(scores.entropies.detach().sum()),
        gap=float(log_ratios.abs().sum()),
        # Both policies are normalised on one support, so this estimator (k3) has no bias.
        behaviour_kl=float((log_ratios.expm1() - log_ratios).sum()),
        reference_kl=float(reference_kl.detach().sum()),
        teacher_kl=float(teacher_kl.detach().sum()),
        fresh_tokens=sum(len(row.labels) for row in rows if row.is_fresh),
        fresh_gap=float((capped_gaps * fresh).sum()),
        largest_gap=float(log_ratios.abs().max()),
    )


def _joined(arrays: Sequence[NDArray[np.float32] | None], device: torch.device) -> Tensor | None:
    present = [array for array in arrays if array is not None]
    return torch.from_numpy(np.concatenate(present)).to(device) if present else None
