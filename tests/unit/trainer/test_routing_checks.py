"""What the trainer refuses of a job or a group with recorded experts."""

import numpy as np
import pytest

from rollmesh.errors import InputError, InvalidArgument
from rollmesh.generation.proto_convert import mask_to_proto, reward_to_proto
from rollmesh.generation.routed_experts import RoutingShape
from rollmesh.v1 import Group
from rollmesh_trainer.ingest.validation import check_experts, check_settings
from rollmesh_trainer.preflight.routing_replay import replayed_shape

REPLAY = "algorithm.routing_replay=true"
SHAPE = RoutingShape(layers=(0, 1), experts=4, experts_per_token=2)


def test_a_group_that_its_experts_would_make_too_large_is_refused(job, tiny):
    sets = [f"model.name={tiny.folder('moe')}", "sampling={group_size=256,max_new_tokens=131072}"]
    assert replayed_shape(job.load(*sets)) is None
    with pytest.raises(InputError, match="routed experts take"):
        replayed_shape(job.load(*sets, REPLAY))


@pytest.mark.parametrize("replays", [False, True])
def test_the_trainer_refuses_an_echo_that_is_not_the_runs(job, replays):
    config = job.load(*[REPLAY] * replays)
    group = Group(
        purpose="PURPOSE_TRAIN",
        reward=reward_to_proto(config.training_reward),
        mask=mask_to_proto(True),
        record_experts=not replays,
    )
    with pytest.raises(InvalidArgument, match="record_experts is not the run's"):
        check_settings(group, config)


def routed_group(rows, layers=2, width=2):
    routed = {"ids": np.array(rows, "<i4").tobytes(), "layers": layers, "experts_per_token": width}
    return Group(prompt_token_ids=[1, 2], samples=[{"token_ids": [3], "routed_experts": routed}])


@pytest.mark.parametrize(
    ("group", "words"),
    [
        (routed_group([]), "whole rows"),
        (routed_group([0, 1] * 3), "whole rows"),
        (routed_group([0, 1] * 4, layers=-2, width=-2), "whole rows"),
        (routed_group([0, 1] * 6), r"shape \(3, 2, 2\)"),
        (routed_group([0, 1] * 4, layers=1, width=4), r"shape \(2, 1, 4\)"),
        (routed_group([0, 1] * 3 + [0, 4]), "outside the model's 0 to 3"),
        (routed_group([0, 1] * 3 + [0, -1]), "outside the model's 0 to 3"),
        (routed_group([0, 1] * 3 + [2, 2]), "an expert twice"),
    ],
)
def test_experts_that_could_fail_a_step_are_refused(group, words):
    check_experts(routed_group([0, 1] * 4), SHAPE)
    with pytest.raises(InvalidArgument, match=f"sample 0: .*{words}"):
        check_experts(group, SHAPE)
