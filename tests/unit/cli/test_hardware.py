import os

import pytest
import torch

from rollmesh.errors import InputError
from rollmesh.models.loading import compute_dtype, pick_device
from rollmesh_cli.runtime.cpu_threads import limit_threads, share_cores


@pytest.mark.parametrize(
    ("cores", "workers", "take_turns", "expected"),
    [(2, 1, False, (1, 1)), (2, 1, True, (2, 2)), (16, 3, False, (10, 2)), (1, 4, False, (1, 1))],
)
def test_cores_are_shared_out(cores, workers, take_turns, expected):
    assert share_cores(cores, workers, take_turns=take_turns) == expected


@pytest.mark.parametrize(
    ("shares_cores", "own_settings", "spins"),
    [
        (True, {}, None),
        (False, {}, "100"),
        (False, {"GOMP_SPINCOUNT": "5000"}, "5000"),
        (False, {"OMP_WAIT_POLICY": "PASSIVE"}, None),
    ],
)
def test_threads_hardly_spin_on_cores_that_another_service_may_take(
    job, monkeypatch, shares_cores, own_settings, spins
):
    config = job.load()
    monkeypatch.setattr(os, "environ", dict(own_settings))

    limit_threads("rollout", config, 1, shares_cores=shares_cores)

    assert os.environ.get("GOMP_SPINCOUNT") == spins


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"avx2": True, "avx512_f": True}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
    ],
)
def test_auto_is_bfloat16_only_where_the_processor_has_it(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert compute_dtype("auto", torch.device("cpu")) == expected
    assert compute_dtype("float32", torch.device("cpu")) == torch.float32


def test_a_gpu_that_is_not_there_is_refused_and_an_empty_list_means_the_cpu():
    assert pick_device(()) == torch.device("cpu")
    with pytest.raises(InputError, match="torch finds"):
        pick_device((torch.cuda.device_count(),))
