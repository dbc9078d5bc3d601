"""A job's own advantage and loss functions. Run as a program, it tries them on made-up numbers."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from rollmesh.algorithms.types import LossInput
from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.plugins.failures import describe_failure
from rollmesh.plugins.loader import load_function
from rollmesh.plugins.pinned_sources import PinnedSources
from rollmesh_trainer.algorithms.advantages import ADVANTAGES, Advantage
from rollmesh_trainer.algorithms.losses import LOSSES, Loss


@dataclass(frozen=True)
class Functions:
    advantage: Advantage
    loss: Loss

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        advantage, loss = config.algorithm.advantage, config.algorithm.loss
        return cls(
            ADVANTAGES.get(advantage) or _Own("advantage", advantage, config.base_dir).advantage,
            LOSSES.get(loss) or _Own("loss", loss, config.base_dir).loss,
        )


class _Own:
    """A mistake in the function stops the run with its cause, before it reaches the weights."""

    def __init__(self, key: str, name: str, base_dir: Path) -> None:
        self._setting = f"algorithm.{key} = {name!r}"
        try:
            self._function: Callable[[Any], Any] = load_function(
                name, "native", base_dir, PinnedSources()
            )
        except InputError as error:
            raise InputError(f"{self._setting}: {error}") from None

    def advantage(self, rewards: Sequence[float]) -> list[float]:
        result = self._call(list(rewards))
        try:
            advantages = [float(value) for value in result]
        except (TypeError, ValueError):
            advantages = []
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise InputError(
                f"{self._setting} must return a finite number for each reward; "
                f"for {rewards!r:.200} it returned {result!r:.200}"
            )
        return advantages

    def loss(self, batch: LossInput) -> Tensor:
        losses = self._call(batch)
        if not isinstance(losses, Tensor) or losses.shape != batch.logprobs.shape:
            found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else losses
            raise InputError(
                f"{self._setting} must return a tensor with a loss for each token, of the shape "
                f"of `logprobs`, since rollmesh takes the mean; got {found!s:.80}"
            )
        if not losses.requires_grad:
            raise InputError(f"{self._setting} returns a tensor that has no gradient by `logprobs`")
        return losses

    def _call(self, argument: Any) -> Any:
        try:
            return self._function(argument)
        except (Exception, SystemExit) as error:
            # Without this frame, the first one is in the user's file.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise InputError(f"{self._setting} failed: {describe_failure(error)}") from error


def try_functions(config: RunConfig) -> None:
    functions, algorithm = Functions.of(config), config.algorithm
    size = max(2, config.sampling.group_size)
    functions.advantage([float(index % 2) for index in range(size)])
    functions.advantage([0.0] * size)
    logprobs = torch.tensor([-0.5, -1.0, -2.0], requires_grad=True)
    functions.loss(
        LossInput(
            logprobs=logprobs,
            proximal_logprobs=logprobs.detach(),
            behaviour_logprobs=logprobs.detach() - 0.1,
            advantages=torch.tensor([1.0, 1.0, -1.0]),
            sample_index=torch.tensor([0, 0, 1]),
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            behaviour_weight_cap=algorithm.behaviour_weight_cap,
        )
    )


if __name__ == "__main__":
    try:
        try_functions(RunConfig.model_validate_json(sys.stdin.read()))
    except InputError as refusal:
        sys.exit(f"\n{' '.join(str(refusal).splitlines())}")
