"""The learning rate of each step."""

import math

from rollmesh.config.sections.optimizer import OptimizerSection
from rollmesh.runs.jsonl import Record


class LRScheduler:
    """The rates of a run whose length may change on a resume. Its state is the logged metrics."""

    def __init__(self, optimizer: OptimizerSection) -> None:
        self._optimizer = optimizer
        self._latest: Record | None = None
        self._to_replay: dict[int, float] = {}

    def observe(self, record: Record, *, is_to_replay: bool) -> None:
        """Take a step's logged metrics. A step that will be replayed keeps its logged rate."""
        self._latest = record
        if is_to_replay:
            self._to_replay[record["step"]] = record["lr"]

    def rate(self, step: int, steps: int) -> float:
        """A step's rate on a curve of `steps` that is scaled to meet the latest, so none jumps."""
        if step in self._to_replay:
            return self._to_replay[step]
        rate = learning_rate(self._optimizer, step, steps)
        if self._latest and rate:
            rate *= self._latest["lr"] / learning_rate(self._optimizer, self._latest["step"], steps)
        return rate


def learning_rate(optimizer: OptimizerSection, step: int, steps: int) -> float:
    """The schedule's rate for `step`, from 1. It is never 0, which would waste the samples."""
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    progress = (step - 1 - optimizer.warmup_steps) / (steps - optimizer.warmup_steps)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return optimizer.lr * factors[optimizer.schedule]
