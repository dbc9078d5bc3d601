"""One training step, from a batch of groups to new weights."""

import math
import statistics
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollmesh.config.resolve import RunConfig
from rollmesh.generation.groups import episode_rows
from rollmesh.limits import MIN_LOGPROB
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_trainer.algorithms.advantages import BatchAdvantages, group_advantages, whiten
from rollmesh_trainer.algorithms.objective import LossStats
from rollmesh_trainer.batching.sequence import TrainSequence
from rollmesh_trainer.checks.agreement import Comparison, is_fresh, probe_rows
from rollmesh_trainer.distributed.worker_group import WorkerGroup

# Enough to show that an update has wrecked the policy, at next to no cost.
_UPDATE_PROBE_TOKENS = 16


@dataclass(frozen=True)
class StepMetrics:
    """None stands for a figure that was not computed, or is not finite."""

    loss: float | None
    grad_norm: float | None
    entropy: float | None
    sampler_entropy: float
    logprob_gap: float | None
    logprob_gap_max: float | None
    update_gap: float | None
    behaviour_kl: float | None
    kl: float | None
    teacher_kl: float | None
    # The sampled tokens that went through the model: those of skipped groups did not.
    trained_tokens: int
    skipped_updates: int


class Step:
    """`prepare` leaves the weights as they are, so a step can be given up until `finish`."""

    def __init__(
        self,
        worker_group: WorkerGroup,
        config: RunConfig,
        groups: Sequence[pb.Group],
        version: int = 0,
    ) -> None:
        """`version` is that of the backend's weights."""
        self._version = version
        self._worker_group = worker_group
        self._config = config
        self.groups = groups
        self.abandon = threading.Event()
        self.advantages: BatchAdvantages = []
        # Those after the first.
        self._updates: list[list[TrainSequence]] = []
        self._tally = LossStats()

    def prepare(self) -> None:
        self.advantages = self._find_advantages()
        count = self._config.algorithm.updates_per_step
        shares = np.array_split(np.arange(len(self.groups)), count)
        first, *later = (self._plan_update(share.tolist()) for share in shares)
        # The first update starts from the proximal policy, so it needs no pass of its own.
        proximal = self._worker_group.compute_logprobs([row for rows in later for row in rows])
        self._updates = [
            [replace(row, proximal_logprobs=proximal[row]) for row in rows] for rows in later
        ]
        self._tally = self._worker_group.accumulate(first, self.abandon)

    @property
    def comparison(self) -> Comparison:
        """Of the fresh samples that `prepare` has computed."""
        return Comparison(self._tally.fresh_tokens, self._tally.fresh_gap)

    def finish(self, learning_rate: float) -> StepMetrics:
        norms, tally = [self._worker_group.apply(learning_rate)], self._tally
        for rows in self._updates:
            tally += self._worker_group.accumulate(rows)
            norms.append(self._worker_group.apply(learning_rate))

        def per_token(total: float) -> float | None:
            return _finite(total / tally.tokens) if tally.tokens else None

        return StepMetrics(
            loss=_finite(tally.loss / len(norms)),
            grad_norm=_finite(statistics.fmean(norms)),
            entropy=per_token(tally.entropy),
            sampler_entropy=_sampler_entropy(self.groups),
            logprob_gap=per_token(tally.gap),
            logprob_gap_max=_finite(tally.largest_gap) if tally.tokens else None,
            update_gap=self._update_gap() if tally.tokens else None,
            behaviour_kl=per_token(tally.behaviour_kl),
            kl=per_token(tally.reference_kl) if self._config.algorithm.kl_loss_coef else None,
            teacher_kl=per_token(tally.teacher_kl) if self._config.teacher else None,
            trained_tokens=tally.tokens,
            skipped_updates=sum(not math.isfinite(norm) for norm in norms),
        )

    def _update_gap(self) -> float | None:
        """How far the step has moved the policy. None if the next `logprob_gap` will show that."""
        is_last = self._version + 1 == self._config.run.steps
        samples = (sample for group in self.groups for sample in group.samples)
        if not (is_last or all(is_fresh(sample, self._version) for sample in samples)):
            return None
        rows = probe_rows(self.groups, None, self._config, _UPDATE_PROBE_TOKENS)
        after = self._worker_group.compute_logprobs(rows)
        gaps = np.concatenate([abs(after[row] - row.behaviour_logprobs) for row in rows])
        # Weights that give no finite figure are as far off as can be.
        return float(np.nan_to_num(gaps, nan=-MIN_LOGPROB, posinf=-MIN_LOGPROB).mean())

    def _find_advantages(self) -> BatchAdvantages:
        algorithm, function = self._config.algorithm, self._worker_group.functions.advantage
        advantages = [group_advantages(group, function) for group in self.groups]
        if algorithm.advantage == "reinforce_pp":
            advantages = whiten(self.groups, advantages)
        if algorithm.trains_unscored:
            return [[advantage or 0.0 for advantage in of_group] for of_group in advantages]
        return advantages

    def _plan_update(self, group_indices: list[int]) -> list[TrainSequence]:
        """The rows to compute. Those of skipped groups still count in the denominator."""
        # The rows of each episode, which is one sample however its history forked.
        counted: list[list[TrainSequence]] = []
        computed: list[list[TrainSequence]] = []
        for index in group_indices:
            group, advantages = self.groups[index], self.advantages[index]
            episodes = [
                [self._row(group, group.samples[place], its) for place in places]
                for places in episode_rows(group)
                if (its := advantages[places[0]]) is not None
            ]
            counted += episodes
            if any(advantages) or not self._config.algorithm.skips_flat_groups:
                computed += episodes

        token_count = sum(map(_token_count, counted))

        def with_shares(episode: list[TrainSequence]) -> list[TrainSequence]:
            denominators = {
                "token": token_count,
                "sequence": len(counted) * _token_count(episode),
                "constant": len(counted) * self._config.sampling.max_new_tokens,
            }
            share = 1 / denominators[self._config.algorithm.loss_normalization]
            return [replace(row, loss_share=share) for row in episode]

        return [row for episode in computed for row in with_shares(episode)]

    def _row(self, group: pb.Group, sample: pb.Sample, advantage: float) -> TrainSequence:
        row = TrainSequence.of(
            group, sample, replay_mask=self._config.sampling.use_rollout_sampling_mask
        )
        return replace(row, advantage=advantage, is_fresh=is_fresh(sample, self._version))


def _sampler_entropy(groups: Sequence[pb.Group]) -> float:
    """An estimate from the sampled tokens, which needs no pass and so covers flat groups too."""
    logprobs = [
        np.array(s.logprobs)[np.array(s.loss_mask, bool)] for g in groups for s in g.samples
    ]
    return max(0.0, -float(np.concatenate(logprobs).mean()))


def _token_count(rows: Sequence[TrainSequence]) -> int:
    return sum(len(row.labels) for row in rows)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
