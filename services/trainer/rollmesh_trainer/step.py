"""One training step, from a batch of groups to new weights."""

import math
import statistics
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollmesh.config.resolve import RunConfig
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_trainer.advantages import group_advantages
from rollmesh_trainer.backend import Backend
from rollmesh_trainer.loss import decoupled_ppo
from rollmesh_trainer.rows import Row
from rollmesh_trainer.scoring import Scores, per_token


class StepAbandoned(Exception):
    pass


@dataclass(frozen=True)
class StepFigures:
    """None stands for a figure that was not computed, or is not finite."""

    loss: float | None
    grad_norm: float | None
    entropy: float | None
    logprob_gap: float | None
    logprob_gap_max: float | None
    behaviour_kl: float | None
    # The sampled tokens that went through the model: those of skipped groups did not.
    trained_tokens: int
    skipped_updates: int


class Step:
    """`prepare` leaves the weights as they are, so a step can be given up until `finish`."""

    def __init__(self, backend: Backend, config: RunConfig, groups: Sequence[pb.Group]) -> None:
        self._backend = backend
        self._config = config
        self.groups = groups
        self.abandon = threading.Event()
        self.advantages: list[list[float | None]] = []
        self._updates: list[list[Row]] = []
        self._advantage: dict[Row, float] = {}
        self._loss_share: dict[Row, float] = {}
        self._proximal: dict[Row, Tensor] = {}
        self._loss = 0.0
        self._entropies: list[Tensor] = []
        self._log_ratios: list[Tensor] = []

    def prepare(self) -> None:
        self.advantages = [group_advantages(group) for group in self.groups]
        count = self._config.algorithm.updates_per_step
        shares = np.array_split(np.arange(len(self.groups)), count)
        self._updates = [self._plan_update(share.tolist()) for share in shares]
        # The first update starts from the proximal policy, so it needs no pass of its own.
        self._proximal = self._backend.score([row for rows in self._updates[1:] for row in rows])
        self._backend.accumulate(self._updates[0], self._objective)

    def finish(self, learning_rate: float) -> StepFigures:
        norms = [self._backend.apply(learning_rate)]
        for rows in self._updates[1:]:
            self._backend.accumulate(rows, self._objective)
            norms.append(self._backend.apply(learning_rate))

        log_ratios = torch.cat(self._log_ratios) if self._log_ratios else None

        def over_tokens(figure: Callable[[Tensor], Tensor]) -> float | None:
            return None if log_ratios is None else _finite(float(figure(log_ratios)))

        return StepFigures(
            loss=_finite(self._loss / len(norms)),
            grad_norm=_finite(statistics.fmean(norms)),
            entropy=over_tokens(lambda _: torch.cat(self._entropies).mean()),
            logprob_gap=over_tokens(lambda ratios: ratios.abs().mean()),
            logprob_gap_max=over_tokens(lambda ratios: ratios.abs().max()),
            # Both policies are normalised on one support, so this estimator (k3) has no bias.
            behaviour_kl=over_tokens(lambda ratios: (ratios.double().expm1() - ratios).mean()),
            trained_tokens=0 if log_ratios is None else len(log_ratios),
            skipped_updates=sum(not math.isfinite(norm) for norm in norms),
        )

    def _plan_update(self, group_indices: list[int]) -> list[Row]:
        """The rows to compute. Those of skipped groups still count in the denominator."""
        replay_mask = self._config.sampling.use_rollout_sampling_mask
        counted, computed = [], []
        for index in group_indices:
            group, advantages = self.groups[index], self.advantages[index]
            rows = {
                Row.of(group, sample, replay_mask=replay_mask): advantage
                for sample, advantage in zip(group.samples, advantages, strict=True)
                if advantage is not None
            }
            self._advantage |= rows
            counted += list(rows)
            if any(rows.values()) or not self._config.trainer.skip_flat_groups:
                computed += list(rows)

        token_count = sum(len(row.targets) for row in counted)
        for row in computed:
            denominators = {
                "token": token_count,
                "sequence": len(counted) * len(row.targets),
                "constant": len(counted) * self._config.sampling.max_new_tokens,
            }
            self._loss_share[row] = 1 / denominators[self._config.algorithm.loss_normalization]
        return computed

    def _objective(self, rows: Sequence[Row], scores: Scores) -> Tensor:
        if self.abandon.is_set():
            raise StepAbandoned
        logprobs, device = scores.logprobs, scores.logprobs.device
        behaviour = torch.from_numpy(np.concatenate([row.behaviour_logprobs for row in rows]))
        behaviour = behaviour.to(device)
        proximal = logprobs.detach()
        if rows[0] in self._proximal:
            proximal = torch.cat([self._proximal[row] for row in rows])
        advantages = per_token([self._advantage[row] for row in rows], rows, device)
        losses = decoupled_ppo(logprobs, proximal, behaviour, advantages, self._config.algorithm)
        loss = (losses * per_token([self._loss_share[row] for row in rows], rows, device)).sum()

        self._loss += float(loss.detach())
        self._entropies.append(scores.entropies.detach())
        self._log_ratios.append(proximal - behaviour)
        return loss


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
