"""The CISPO loss."""

from torch import Tensor

from rollmesh.algorithms.losses.ratios import clip, ratio
from rollmesh.algorithms.types import LossInput


def cispo(batch: LossInput) -> Tensor:
    """REINFORCE with a clipped importance weight, so that no token loses its gradient."""
    weight = clip(ratio(batch.logprobs.detach(), batch.behaviour_logprobs), batch)
    return -weight * batch.advantages * batch.logprobs
