"""The thread that loads a model keeps no helpers, which would slow the one that computes."""

import sys

import psutil
import pytest
import torch

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.cpu.openmp import release_openmp_threads
from rollmesh_rollout.engines.torch.engine import TorchEngine
from rollmesh_trainer.distributed.comm import Ranks
from rollmesh_trainer.distributed.rank_info import RankInfo
from rollmesh_trainer.service import load_worker_group
from tests.support.engines import load_causal_lm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes GNU's OpenMP")


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def threads_started_by_computing():
    before = thread_ids()
    assert torch.ones(1_000_000).sum() == 1_000_000
    return thread_ids() - before


@pytest.fixture
def with_a_helper():
    torch.set_num_threads(2)
    threads_started_by_computing()
    yield
    release_openmp_threads()
    torch.set_num_threads(1)


def load_engine(job):
    source = job.load().model.source
    TorchEngine(load_causal_lm(source), Tokenizer(source), 8)


def load_trainer(job):
    config = job.load()
    load_worker_group(config, Ranks(RankInfo(), config.trainer))


@pytest.mark.parametrize("load", [load_engine, load_trainer])
def test_after_loading_a_thread_has_no_helpers_until_it_computes_again(job, with_a_helper, load):
    load(job)

    assert threads_started_by_computing()
