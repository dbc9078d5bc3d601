"""The check that sampler and trainer give the same log-probabilities under the same weights.

Every importance ratio rests on that. docs/guides/checks.md has the measurements behind the limits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollmesh.config.resolve import RunConfig
from rollmesh.utils.aio import Observable
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_trainer.batching.sequence import TrainSequence

# The mean gap, in nats, that rounding may explain.
FLOAT32_LIMIT, ROUNDED_LIMIT = 0.002, 0.15
# A token that rounding sends to another expert can be far off, and must not decide alone.
TOKEN_CAP = 5.0
# The limit is widened by that of this many tokens, since the mean of a few is noisy.
_SLACK_TOKENS = 40
# A probe is a sample or more, up to this many sampled tokens.
_PROBE_TOKENS = 2048
# Each probe waits for a version that is this many times as far from the trainer's start.
_PROBE_SPACING = 4


@dataclass(frozen=True)
class Comparison:
    """The gap between sampler and trainer, on tokens that both computed with the same weights."""

    tokens: int
    # The sum over the tokens, each capped at TOKEN_CAP.
    gap: float

    @classmethod
    def of(cls, logprobs: dict[TrainSequence, NDArray[np.float32]]) -> "Comparison":
        gaps = np.concatenate(
            [abs(ours - row.behaviour_logprobs) for row, ours in logprobs.items()]
        )
        return cls(len(gaps), float(np.fmin(gaps, TOKEN_CAP).sum()))


def is_fresh(sample: pb.Sample, version: int) -> bool:
    return all(span.version == version for span in sample.version_spans)


class Agreement:
    """Judges comparisons, and picks the probes that supply them where a batch does not.

    A batch has none if its groups are flat or dropped, or if its samples are a step old.
    """

    def __init__(self, config: RunConfig, *, trains_in_float32: bool) -> None:
        self._config = config
        self._trains_in_float32 = trains_in_float32
        self._first_version: int | None = None
        self._next_probe = 0
        self._has_agreed = False
        # The newest group that is fit for a probe, and its version.
        self._offered: Observable[tuple[int, pb.Group] | None] = Observable(None)

    def offer(self, group: pb.Group) -> None:
        version = max(span.version for sample in group.samples for span in sample.version_spans)
        is_wanted = self._config.checks.agreement and version >= self._next_probe
        if is_wanted and any(is_fresh(sample, version) for sample in group.samples):
            self._offered.set((version, group))

    def has_probe(self, version: int) -> bool:
        offered = self._offered.value
        return offered is not None and offered[0] == version

    async def until_probe(self, version: int) -> None:
        await self._offered.until(lambda _: self.has_probe(version))

    def take_probe(self, version: int) -> tuple[pb.Group, list[TrainSequence]]:
        assert self._offered.value
        _, group = self._offered.value
        self._offered.set(None)
        if self._first_version is None:
            self._first_version = version
        self._next_probe = version + max(1, (version - self._first_version) * (_PROBE_SPACING - 1))
        return group, probe_rows([group], version, self._config)

    def fault(self, found: Comparison, groups: Sequence[pb.Group], version: int) -> str | None:
        """Why the run must stop, if the comparison of samples of these groups says so."""
        if not (self._config.checks.agreement and found.tokens):
            return None
        limit = self.limit(groups)
        if found.gap <= limit * (found.tokens + _SLACK_TOKENS):
            self._has_agreed = True
            return None
        causes = (
            "They agreed earlier, so the engine may have loaded new weights wrongly, or the "
            "weights have diverged, or the two compute long or unusual inputs differently"
            if self._has_agreed
            else "Look for an engine that is quantised, serves another model or applies settings "
            "of its own, or for a client that changes its groups"
        )
        return (
            f"the sampler and the trainer disagree: under the same weights (step {version}), their "
            f"log-probabilities of {found.tokens} tokens have a mean gap of "
            f"{found.gap / found.tokens:.3g} nats, and rounding explains at most {limit:.3g}. "
            f"{causes}. Once that is mended, start in another --run-dir. To train all the same, "
            "raise checks.max_logprob_gap, or set checks.agreement = false"
        )

    def limit(self, groups: Sequence[pb.Group]) -> float:
        if self._config.checks.max_logprob_gap is not None:
            return self._config.checks.max_logprob_gap
        is_exact = self._trains_in_float32 and all(group.is_float32 for group in groups)
        return FLOAT32_LIMIT if is_exact else ROUNDED_LIMIT


def probe_rows(
    groups: Sequence[pb.Group],
    version: int | None,
    config: RunConfig,
    most_tokens: int = _PROBE_TOKENS,
) -> list[TrainSequence]:
    """The first samples, of that version alone or of any, until the budget of tokens is full."""
    replay_mask = config.sampling.use_rollout_sampling_mask

    def rows() -> Iterator[TrainSequence]:
        left = most_tokens
        for group in groups:
            for sample in group.samples:
                if left > 0 and (version is None or is_fresh(sample, version)):
                    yield (row := TrainSequence.of(group, sample, replay_mask=replay_mask))
                    left -= len(row.labels)

    return list(rows())
