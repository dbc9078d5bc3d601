"""The learning rate of each step."""

import math

from rollmesh.config.schema import OptimizerSection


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
