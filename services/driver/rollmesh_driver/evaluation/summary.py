"""An evaluation's metrics, computed so that a reward function's failures cannot raise them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollmesh.config.sections.eval import EvalSection
from rollmesh.v1.staleness_pb2 import Evaluation


class SampleScore(NamedTuple):
    """How one sample scored."""

    reward: float | None
    has_error: bool


def summarize(
    groups: Sequence[Sequence[SampleScore]], section: EvalSection, earlier_floors: Iterable[float]
) -> Evaluation:
    """Compute the mean reward and pass@k from the scores of each example's group.

    A sample with no score counts as the lowest score that this evaluation has ever given, and at
    most 0. Rewards fail mostly on hard examples, so a mean without those would rise with the
    failures.
    """
    # The 0 that this gives a failure is no score, and would beat a negative one.
    fills_in = any(each and each.on_error == "zero" for each in (section.reward, section.agent))
    by_group = [[None if fills_in and s.has_error else s.reward for s in group] for group in groups]
    samples = [sample for group in groups for sample in group]
    scores = [score for group in by_group for score in group if score is not None]
    floor = min([0.0, *scores, *earlier_floors])
    unscored = sum(sample.reward is None for sample in samples)
    counted = scores + [floor] * (len(samples) - len(scores))
    return Evaluation(
        reward=statistics.fmean(counted) if unscored < len(samples) else None,
        reward_scored=statistics.fmean(scores) if scores else None,
        reward_floor=floor,
        sample_count=len(samples),
        unscored_count=unscored,
        reward_errors=sum(sample.has_error for sample in samples),
        pass_at=pass_at_k(by_group, section.pass_reward),
    )


def pass_at_k(groups: Sequence[Sequence[float | None]], threshold: float) -> dict[int, float]:
    """The unbiased estimate of pass@k, for the group size and each power of 2 below it.

    It is the share of all sets of k samples that contain a pass. An unscored sample has not passed.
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
