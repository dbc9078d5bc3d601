"""Which groups the trainer drops for their rewards."""

import pytest

from rollmesh.v1 import Group, Sample
from rollmesh_trainer.algorithms.filters import GroupFilter

WITH_PENALTY = (
    "reward={parts=[{name='task',function='math',weight=0.3},"
    "{name='long',function='overlong',kwargs={buffer=4}}]}"
)


def test_dynamic_sampling_looks_past_the_overlong_penalty(job):
    def group(*pairs):
        return Group(
            samples=[
                Sample(reward=0.3 * task + long, components={"task": task, "long": long})
                for task, long in pairs
            ]
        )

    groups = GroupFilter(job.load(WITH_PENALTY, "algorithm.drop_flat_groups=true"))
    assert "was 0.3 before the overlong penalty" in groups.cause_to_drop(group((1, 0), (1, -0.1)))
    assert groups.cause_to_drop(group((1, -0.3), (0, 0))) is None
    assert groups.cause_to_drop(Group(samples=[{"reward": 0}, {"reward": 1}])) is None
    assert GroupFilter(job.load(WITH_PENALTY)).cause_to_drop(group((0, 0), (0, -1))) is None


@pytest.mark.parametrize(
    ("sample", "words"), [({}, "returned None"), ({"reward": 0, "reward_error": "boom"}, "boom")]
)
def test_a_long_streak_without_any_score_stops_making_steps(job, sample, words):
    groups = GroupFilter(job.load("staleness.max_fruitless_groups=3"))
    useless, useful = Group(samples=[sample] * 2), Group(samples=[sample, {"reward": 0}])
    causes = [groups.cause_to_drop(g) for g in (*[useless] * 3, useful, *[useless] * 4)]
    assert causes[:-1] == [None] * 7 and words in causes[-1]
