"""Tells from the steps' metrics that a policy has collapsed, and which version was still sound.

A falling reward alone may mean harder prompts, and flat groups alone a task that is mastered. So it
takes a step that wrecks the policy, or a lasting fall together with a change in how it answers.
docs/checks.md has the rules.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rollmesh.runs.lines import Line

WINDOW_STEPS = 8
_LOW_STEPS = 6
# The losses bound a log-ratio at this, so samples so far from the policy give no gradient.
WRECKING_GAP = 20.0
_LARGE_GAP = 2.0
_STANDARD_ERRORS = 4.0
_FACTOR = 4.0
_TINY = 1e-9


@dataclass(frozen=True)
class _Window:
    """Some steps in a row."""

    last_step: int
    groups: int
    reward: float
    # Of single samples. A group's samples are alike, so a mean's error counts only the groups.
    deviation: float
    entropy: float | None
    length: float
    truncated: float

    @classmethod
    def of(cls, lines: Sequence[Line], groups_per_step: int) -> Self:
        def mean(key: str) -> float:
            return statistics.fmean(line[key] for line in lines)

        reward = mean("reward")
        squares = (line["reward_std"] ** 2 + (line["reward"] - reward) ** 2 for line in lines)
        has_entropy = all("sampler_entropy" in line for line in lines)
        return cls(
            last_step=lines[-1]["step"],
            groups=len(lines) * groups_per_step,
            reward=reward,
            deviation=math.sqrt(statistics.fmean(squares)),
            entropy=mean("sampler_entropy") if has_entropy else None,
            length=mean("response_length"),
            truncated=mean("truncated_fraction"),
        )

    def standard_error(self, other: Self) -> float:
        """Of the difference between the two rewards."""
        return max(self.deviation, other.deviation) * math.sqrt(1 / self.groups + 1 / other.groups)


class CollapseMonitor:
    """Takes every step's metrics in order. Its findings depend on nothing else."""

    def __init__(self, groups_per_step: int, *, is_shuffled: bool) -> None:
        """Prompts that are not shuffled may grow harder as the run goes on."""
        self._groups_per_step = groups_per_step
        self._is_shuffled = is_shuffled
        self._recent: deque[Line] = deque(maxlen=WINDOW_STEPS)
        self._first: _Window | None = None
        self._best: _Window | None = None
        self._last_large_gap = 0
        # What the latest step shows of a collapse.
        self.cause: str | None = None
        # The newest version whose own samples looked sound.
        self.sound_version = 0

    def observe(self, line: Line) -> None:
        self.cause = None
        gap = max(line.get("logprob_gap") or 0, line.get("update_gap") or 0)
        if gap >= WRECKING_GAP:
            self.cause = (
                f"at step {line['step']} its log-probabilities of its own recent answers had "
                f"moved by {gap:,.0f} nats a token"
            )
            return
        if gap >= _LARGE_GAP:
            self._last_large_gap = line["step"]
        is_sound = not line["skipped_updates"]
        if line["reward"] is not None:
            is_sound &= self._observe_reward(line)
        if is_sound and not self.cause:
            self.sound_version = max(self.sound_version, line["step"] - 1 - line["staleness_max"])

    def _observe_reward(self, line: Line) -> bool:
        """Returns whether this step, taken alone, looks sound."""
        self._recent.append(line)
        now = _Window.of(self._recent, self._groups_per_step)
        self._first = self._first or now
        # Of equal windows the later, whose way of answering is the fairer comparison.
        if self._best is None or now.reward >= self._best.reward:
            self._best = now
        best = self._best
        gain = best.reward - self._first.reward
        margin = max(gain, self._first.deviation) / 2

        def is_stuck(window: _Window) -> bool:
            """Every answer gets one reward, so there is no gradient to lead back."""
            return window.deviation < _TINY and best.reward - window.reward > margin / 10 + _TINY

        fall, least = best.reward - now.reward, _STANDARD_ERRORS * best.standard_error(now)
        least = max(least, margin) + _TINY
        # A dip that has passed still weighs on the window's mean.
        are_low = [best.reward - each["reward"] > margin for each in self._recent]
        has_fallen = fall > least and are_low[-1] and sum(are_low) >= _LOW_STEPS
        is_apart = line["step"] - best.last_step >= WINDOW_STEPS
        if is_apart and (has_fallen or is_stuck(now)) and (change := self._change(best, now)):
            self.cause = (
                f"its reward fell from {best.reward:.3g}, at step {best.last_step}, to "
                f"{now.reward:.3g} over the last {WINDOW_STEPS} steps, and {change}"
            )
        # The doubt begins well before the verdict, so that the way back is to a good model.
        alone = _Window.of([line], self._groups_per_step)
        is_lower = are_low[-1] or is_stuck(alone)
        return fall <= least / 2 and not (is_lower and self._change(best, alone))

    def _change(self, before: _Window, now: _Window) -> str | None:
        """What shows that the policy has changed, and not just the prompts or the reward."""
        if before.entropy is not None and now.entropy is not None:
            has_vanished = before.entropy > max(_FACTOR * now.entropy, now.entropy + 0.1)
            has_burst = self._is_shuffled and now.entropy > 2 * before.entropy + 0.5
            if has_vanished or has_burst:
                return f"its entropy went from {before.entropy:.2f} to {now.entropy:.2f}"
        if self._is_shuffled and now.truncated - before.truncated > 0.5:
            return f"{now.truncated:.0%} of its answers are cut off, up from {before.truncated:.0%}"
        if now.length * _FACTOR < before.length:
            return f"its answers shrank from {before.length:.0f} tokens to {now.length:.0f}"
        if self._last_large_gap > before.last_step:
            return f"it moved abruptly at step {self._last_large_gap}"
        return None
