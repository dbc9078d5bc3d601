"""The chance that at least one of k answers to a prompt passes."""

import math
import statistics
from collections.abc import Sequence


def pass_at_k(groups: Sequence[Sequence[float | None]], threshold: float) -> dict[int, float]:
    """From each prompt's rewards, for the powers of 2 up to the group size, and for that size.

    It is the share of all sets of k answers that have a pass, which is unbiased. An unscored answer
    has not passed.
    """
    size = min(map(len, groups))
    counts = [
        (len(rewards), sum(reward is None or reward < threshold for reward in rewards))
        for rewards in groups
    ]
    return {
        k: statistics.fmean(1 - math.comb(failed, k) / math.comb(n, k) for n, failed in counts)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }
