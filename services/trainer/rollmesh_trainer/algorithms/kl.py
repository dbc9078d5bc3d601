"""Estimators of the KL to the reference that need only the sampled token."""

from torch import Tensor

from rollmesh.algorithms.losses.ratios import log_ratio, ratio


def sampled_kl(estimator: str, logprobs: Tensor, proximal: Tensor, reference: Tensor) -> Tensor:
    """The estimate `k1`, `k2` or `k3` at each token."""
    difference = log_ratio(logprobs, reference)
    if estimator == "k2":
        return difference.square() / 2
    estimate = difference if estimator == "k1" else (-difference).expm1() + difference
    # Without the ratio, k1's gradient would average 0, and k3's be that of the opposite KL.
    return ratio(logprobs, proximal) * estimate
