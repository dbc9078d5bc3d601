"""What a loss function is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LossInput:
    """Some whole samples, one after another. Each tensor has an entry for each sampled token.

    All log-probabilities are at the sample's temperature, and on its support when the mask is on.

    Attributes:
        logprobs: The policy's now. The gradient flows through these.
        proximal_logprobs: The policy's before this step.
        behaviour_logprobs: The sampler's.
        advantages: The advantage of the token's sample, with a remote teacher's term.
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
