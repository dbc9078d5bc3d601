"""An evaluation's figures, made so that a reward's failures do not raise them."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rollmesh.config.sections.eval import EvalSection
from rollmesh.v1.staleness_pb2 import Evaluation
from rollmesh_driver.pass_at_k import pass_at_k


class Outcome(NamedTuple):
    reward: float | None
    has_error: bool


def summarize(
    rows: Sequence[Sequence[Outcome]], section: EvalSection, earlier_floors: Iterable[float]
) -> Evaluation:
    """A sample with no score counts as the lowest that this evaluation has ever given, at most 0.

    Rewards fail mostly on hard rows, so a mean that left those out would rise with the failures.
    """
    # The 0 that this gives a failure is no score, and would beat a negative one.
    fills_in = any(each and each.on_error == "zero" for each in (section.reward, section.agent))
    by_row = [[None if fills_in and s.has_error else s.reward for s in row] for row in rows]
    samples = [sample for row in rows for sample in row]
    scores = [score for row in by_row for score in row if score is not None]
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
        pass_at=pass_at_k(by_row, section.pass_reward),
    )
