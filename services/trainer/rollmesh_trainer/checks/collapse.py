"""Detects a collapsed policy from the steps' metrics, and finds the last version that was sound.

A falling reward alone may mean harder prompts, and flat groups alone a task that is mastered. So it
takes a step that wrecks the policy, or a lasting fall together with a change in its responses.
docs/guides/checks.md has the rules.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rollmesh.runs.jsonl import Record

WINDOW_STEPS = 8
_LOW_STEPS = 6
_FEW_STEPS = 3
# The losses bound a log-ratio at this, so samples so far from the policy give no gradient.
WRECKING_GAP = 20.0
_LARGE_GAP = 2.0
_STANDARD_ERRORS = 4.0
_FACTOR = 4.0
_TINY = 1e-9


@dataclass(frozen=True)
class _Window:
    """The mean metrics of some consecutive steps."""

    last_step: int
    steps: int
    groups: int
    reward: float
    # Of single samples. A group's samples are alike, so a mean's error counts only the groups.
    deviation: float
    # NaN, which no comparison holds for, in steps that an earlier release logged.
    entropy: float
    length: float
    truncated: float

    @classmethod
    def of(cls, records: Sequence[Record], groups_per_step: int) -> Self:
        def mean(key: str) -> float:
            return statistics.fmean(record[key] for record in records)

        reward = mean("reward")
        squares = (r["reward_std"] ** 2 + (r["reward"] - reward) ** 2 for r in records)
        return cls(
            last_step=records[-1]["step"],
            steps=len(records),
            groups=len(records) * groups_per_step,
            reward=reward,
            deviation=math.sqrt(statistics.fmean(squares)),
            entropy=statistics.fmean(record.get("sampler_entropy", math.nan) for record in records),
            length=mean("response_length"),
            truncated=mean("truncated_fraction"),
        )

    def standard_error(self, other: Self) -> float:
        """The standard error of the difference between the two windows' rewards."""
        return max(self.deviation, other.deviation) * math.sqrt(1 / self.groups + 1 / other.groups)


class CollapseMonitor:
    """The collapse check. It takes every step's metrics in order, and depends on nothing else."""

    def __init__(self, groups_per_step: int, *, is_shuffled: bool) -> None:
        """Prompts that are not shuffled may change in kind, and the responses with them."""
        self._groups_per_step = groups_per_step
        self._is_shuffled = is_shuffled
        self._recent: deque[Record] = deque(maxlen=WINDOW_STEPS)
        self._first: _Window | None = None
        self._best: _Window | None = None
        self._last_large_gap = 0
        # What the latest step shows of a collapse, and whether it leaves room for doubt.
        self.cause: str | None = None
        self.is_in_doubt = False
        # The newest version whose own samples looked sound.
        self.sound_version = 0

    def observe(self, record: Record) -> None:
        """Takes a step's record of metrics, and updates the findings."""
        gap = max(record.get("logprob_gap") or 0, record.get("update_gap") or 0)
        if gap >= _LARGE_GAP:
            self._last_large_gap = record["step"]
        self.cause, self.is_in_doubt = None, bool(record["skipped_updates"])
        if gap >= WRECKING_GAP:
            self.cause = (
                f"at step {record['step']} its log-probabilities of its own recent responses had "
                f"moved by {gap:,.0f} nats a token"
            )
        elif record["reward"] is not None:
            self._observe_reward(record)
        if not (self.cause or self.is_in_doubt):
            oldest_version = record["step"] - 1 - record["staleness_max"]
            self.sound_version = max(self.sound_version, oldest_version)

    def _observe_reward(self, record: Record) -> None:
        self._recent.append(record)
        now, last_few, alone = (
            _Window.of(list(self._recent)[-steps:], self._groups_per_step)
            for steps in (WINDOW_STEPS, _FEW_STEPS, 1)
        )
        self._first = self._first or now
        # Of equal windows the later, whose responses are the fairer comparison.
        if self._best is None or now.reward >= self._best.reward:
            self._best = now
        best = self._best
        margin = max(best.reward - self._first.reward, self._first.deviation) / 2

        def is_stuck(window: _Window) -> bool:
            """Every response gets one reward, so there is no gradient to lead back."""
            return window.deviation < _TINY and best.reward - window.reward > margin / 10 + _TINY

        def is_gone(window: _Window) -> bool:
            return 0 <= window.reward < best.reward / _FACTOR

        fall, noise = best.reward - now.reward, _STANDARD_ERRORS * best.standard_error(now)
        least = max(noise, margin) + _TINY
        # A dip that has passed still weighs on the window's mean.
        are_low = [best.reward - each["reward"] > margin for each in self._recent]
        has_fallen = fall > least and are_low[-1] and sum(are_low) >= _LOW_STEPS
        since_best, window, change = record["step"] - best.last_step, now, None
        if since_best >= WINDOW_STEPS and (has_fallen or is_stuck(now)):
            change = self._abnormal_change(best, now) or self._narrowing(best, now)
        elif since_best >= WINDOW_STEPS and is_gone(now) and is_gone(alone):
            change = self._abnormal_change(best, now)
        elif since_best >= _FEW_STEPS and (is_gone(last_few) or is_stuck(last_few)):
            window, change = last_few, self._abrupt_move(best)
        if change:
            self.cause = (
                f"its reward fell from {best.reward:.3g}, at step {best.last_step}, to "
                f"{window.reward:.3g} over the last {window.steps} steps, and {change}"
            )
        # The doubt begins well before the verdict, so that the way back is to a good model.
        is_poor = are_low[-1] or is_stuck(alone)
        self.is_in_doubt |= bool(
            fall > least / 2
            or ((is_poor or is_gone(alone)) and self._abnormal_change(best, alone))
            or (is_poor and self._narrowing(best, alone))
        )

    def _abrupt_move(self, before: _Window) -> str | None:
        # A step's update comes after its samples, so the best step may be the one.
        if self._last_large_gap >= before.last_step:
            return f"it moved abruptly at step {self._last_large_gap}"
        return None

    def _abnormal_change(self, before: _Window, now: _Window) -> str | None:
        """A change in the policy that learning does not bring."""
        if self._is_shuffled and now.entropy > 2 * before.entropy + 0.5:
            return f"its entropy went from {before.entropy:.2f} to {now.entropy:.2f}"
        if self._is_shuffled and (share := now.truncated) - before.truncated > 0.5:
            return f"{share:.0%} of its responses are cut off, up from {before.truncated:.0%}"
        return self._abrupt_move(before)

    def _narrowing(self, before: _Window, now: _Window) -> str | None:
        """A change that learning brings too, so it counts only beside a fall that is certain."""
        if not (self._is_shuffled or now.deviation < _TINY):
            return None
        if before.entropy > max(_FACTOR * now.entropy, now.entropy + 0.1):
            return f"its entropy went from {before.entropy:.2f} to {now.entropy:.2f}"
        if self._is_shuffled and now.length * _FACTOR < before.length:
            return f"its responses shrank from {before.length:.0f} tokens to {now.length:.0f}"
        return None
