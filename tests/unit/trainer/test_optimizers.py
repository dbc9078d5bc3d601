"""A new optimizer is one function and one entry of the registry."""

import asyncio

import pytest
import torch

from rollmesh.config.migrate import read_stored_config
from rollmesh.config.resume import require_resumable
from rollmesh.errors import InputError
from rollmesh_trainer.preflight.parallelism import check_layout
from tests.support.models import CONFIGS
from tests.support.optimizers import BUILDERS, more_optimizers
from tests.support.training import sampled_groups, take_step, trainer

pytestmark = pytest.mark.gpu

RATE = 0.01


@pytest.fixture(autouse=True)
def registered():
    with more_optimizers():
        yield


@pytest.fixture(scope="module")
def groups(tiny):
    return asyncio.run(sampled_groups(tiny.folder("llama"), length=6))[:2]


@pytest.mark.parametrize(
    ("name", "state"), [("sgd", {"momentum_buffer"}), ("normalized", {"of_matrix", "of_vector"})]
)
def test_a_registered_optimizer_steps_as_it_does_alone_and_resumes_bit_for_bit(
    job, tiny, groups, tmp_path, name, state
):
    config = job.load(f"optimizer.name={name}", "optimizer.weight_decay=0.1")
    backend, worker_group = trainer(tiny.folder("llama"), config)
    expected = dict(tiny.reference("llama").named_parameters())
    alone = BUILDERS[name](expected, config.optimizer)
    alone.param_groups[0]["lr"] = RATE
    for _ in range(2):
        take_step(worker_group, config, groups, RATE)
        for key, parameter in expected.items():
            parameter.grad = backend.parameters[key].grad.to("cpu", copy=True)
        alone.step()
    for key, parameter in expected.items():
        torch.testing.assert_close(backend.parameters[key].cpu(), parameter, rtol=0, atol=1e-6)

    worker_group.save_checkpoint(tmp_path)
    assert {file.name.split("-")[0] for file in tmp_path.glob("*.safetensors")} == {
        "weights",
        *state,
    }
    resumed, resumed_group = trainer(tiny.folder("llama"), config)
    resumed_group.load_checkpoint(tmp_path)
    for each in (worker_group, resumed_group):
        take_step(each, config, groups, RATE)
    for key, parameter in backend.parameters.items():
        assert torch.equal(resumed.parameters[key], parameter), key


def test_an_unknown_name_gets_the_known_ones(job):
    with pytest.raises(InputError, match=r"optimizer\.name must be 'adamw', .*; got 'adam'"):
        job.load("optimizer.name=adam")


def test_a_run_from_before_the_key_has_adamw_and_may_not_change_it(job):
    stored = job.load().model_dump(mode="json")
    del stored["optimizer"]["name"]
    before = read_stored_config(stored)
    require_resumable(before, job.load())
    with pytest.raises(InputError, match=r"optimizer\.name was 'adamw' and is now 'sgd'"):
        require_resumable(before, job.load("optimizer.name=sgd"))


def test_megatron_refuses_an_optimizer_that_needs_whole_matrices(job):
    def check(name):
        config = job.load("trainer.backend=megatron", f"optimizer.name={name}")
        check_layout(config, CONFIGS["llama"]())

    check("sgd")
    with pytest.raises(InputError, match=r'does not take optimizer\.name = "normalized"'):
        check("normalized")
