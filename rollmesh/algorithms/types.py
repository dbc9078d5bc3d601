"""What an advantage estimator and a policy loss take and return.

Either may also have keyword parameters, which `algorithm.kwargs` fills by name.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# What an estimator returns, laid out as `AdvantageInput.rewards`. A sample's entry is one number,
# or a number for each of its sampled tokens.
Advantages = Sequence[Sequence[float | Sequence[float]]]


@dataclass(frozen=True)
class AdvantageInput:
    """The input of an advantage estimator: the scored samples of a step, group by group.

    Every group has at least one. An agent's episode is one sample, even if its history forked.

    Attributes:
        rewards: For each group, the reward of each sample.
        lengths: For each group, the number of sampled tokens in each sample.
    """

    rewards: list[list[float]]
    lengths: list[list[int]]


@dataclass(frozen=True)
class LossInput:
    """The input of a policy loss: the samples of one micro-batch, one after another.

    Each tensor has an entry for each sampled token. All log-probabilities are at the sample's
    temperature, and on its support when the sampling mask is on.

    Attributes:
        logprobs: The current policy's. The gradient flows through these.
        proximal_logprobs: The policy's before this step, also called the old log-probabilities.
        behaviour_logprobs: The sampler's, also called the rollout log-probabilities.
        advantages: The token's advantage, with a remote teacher's term.
        sample_index: The token's sample, counted from 0.
        clip_low: `algorithm.clip_low`.
        clip_high: `algorithm.clip_high`.
        behaviour_weight_cap: `algorithm.behaviour_weight_cap`.
    """

    logprobs: Tensor
    proximal_logprobs: Tensor
    behaviour_logprobs: Tensor
    advantages: Tensor
    sample_index: Tensor
    clip_low: float
    clip_high: float
    behaviour_weight_cap: float


@dataclass(frozen=True)
class LossOutput:
    """The result of a policy loss. A loss without metrics may return `losses` alone.

    Attributes:
        losses: The loss of each token. rollmesh adds the other terms and takes the mean.
        metrics: For each name, a value for each token, or one number that holds for all of them.
            The mean over the step's tokens is logged as `loss/NAME`.
    """

    losses: Tensor
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
