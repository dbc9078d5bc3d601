"""The learning rate of each step."""

import math

from rollmesh.config.sections.optimizer import OptimizerSection
from rollmesh.runs.jsonl import Record


class Schedule:
    """The rates of a run whose length may change on a resume. Its state is the logged metrics."""

    def __init__(self, optimizer: OptimizerSection) -> None:
        self._optimizer = optimizer
        self._latest: Record | None = None
        self._to_replay: dict[int, float] = {}

    def observe(self, line: Record, *, is_to_replay: bool) -> None:
        self._latest = line
        if is_to_replay:
            self._to_replay[line["step"]] = line["lr"]

    def rate(self, step: int, steps: int) -> float:
        """The curve of that length, scaled to pass through the latest rate, so it never jumps."""
        if step in self._to_replay:
            return self._to_replay[step]
        rate = learning_rate(self._optimizer, step, steps)
        if self._latest and rate:
            rate *= self._latest["lr"] / learning_rate(self._optimizer, self._latest["step"], steps)
        return rate


def learning_rate(optimizer: OptimizerSection, step: int, steps: int) -> float:
    """`step` counts from 1. No step gets a rate of 0, which would waste its samples."""
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    progress = (step - 1 - optimizer.warmup_steps) / (steps - optimizer.warmup_steps)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return optimizer.lr * factors[optimizer.schedule]
