import os

import pytest

from rollmesh_cli.runtime.cpu_threads import share_cores, torch_variables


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

    variables = torch_variables("rollout", config, 1, shares_cores=shares_cores)

    assert variables.get("GOMP_SPINCOUNT") == spins


@pytest.mark.parametrize(
    ("service", "engine", "own_settings", "expected"),
    [
        ("trainer", "sglang", {}, "expandable_segments:True"),
        ("rollout", "torch", {}, "expandable_segments:True"),
        ("rollout", "sglang", {}, None),
        ("trainer", "torch", {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}, "backend:native"),
        ("trainer", "torch", {"PYTORCH_ALLOC_CONF": "backend:native"}, None),
    ],
)
def test_a_gpus_segments_expand_except_in_a_server_or_against_the_users_choice(
    job, monkeypatch, service, engine, own_settings, expected
):
    config = job.load(f"rollout.engine={engine}")
    monkeypatch.setattr(os, "environ", dict(own_settings))
    monkeypatch.setattr("rollmesh_cli.runtime.cpu_threads.has_gpus", lambda: True)

    variables = torch_variables(service, config, 1, shares_cores=True)

    assert variables.get("PYTORCH_CUDA_ALLOC_CONF") == expected
