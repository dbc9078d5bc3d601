"""What a reward function may return."""

import numpy as np
import pytest

from rollmesh.rewards.types import Score, read_group_result, read_result


def test_every_form_of_result_is_read():
    assert read_result(1, "score") == read_result(np.float32(1), "score") == Score(1.0)
    assert read_result(None, "score") == Score(None)
    mixed = read_result({"score": 1.0, "acc": True, "pred": "42", "steps": [1, 2]}, "score")
    assert mixed == Score(1, {"acc": 1}, notes={"pred": "42"})
    assert read_result({"score": 1, "other": 2}, "other") == Score(2, {"score": 1})
    assert read_group_result(np.arange(2), "score", 2) == [Score(0), Score(1)]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ([{"acc": 1}], r"no 'score'; its keys are \['acc'\]"),
        ([float("nan")], "finite number"),
        ([1e300], "finite number"),
        (["1"], "finite number"),
        ([1, 2], "1 samples, but got 2"),
        (1, "returns a list"),
    ],
)
def test_an_unusable_result_says_why(result, words):
    with pytest.raises(ValueError, match=words):
        read_group_result(result, "score", 1)
