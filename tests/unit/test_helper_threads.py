"""The thread that loads a model keeps no helpers, which would slow the one that computes."""

import sys

import psutil
import pytest
import torch

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.policy.threads import dismiss_helper_threads
from rollmesh_rollout.torch_engine.engine import TorchEngine
from rollmesh_trainer.placement import Placement
from rollmesh_trainer.ranks import Ranks
from rollmesh_trainer.service import load_backend
from tests.support.engines import load_policy
from tests.support.jobs import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there is it GNU's OpenMP")


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.fixture
def helpers():
    dismiss_helper_threads()
    torch.set_num_threads(2)
    before = thread_ids()
    torch.ones(1_000_000).sum()
    yield thread_ids() - before
    dismiss_helper_threads()
    torch.set_num_threads(1)


def load_engine(job):
    source = job.load().model.source
    TorchEngine(load_policy(source), Tokenizer(source), 8)


def load_trainer(job):
    config = job.load()
    load_backend(config, Ranks(Placement(), config.trainer))


@pytest.mark.parametrize("load", [load_engine, load_trainer])
def test_loading_ends_the_helpers_and_torch_still_computes(job, helpers, load):
    assert helpers

    load(job)

    wait_until(lambda: not helpers & thread_ids(), seconds=10)
    assert torch.get_num_threads() == 2
    assert torch.ones(1_000_000).sum() == 1_000_000
