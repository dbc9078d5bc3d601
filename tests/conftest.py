import gc
import os
from collections import Counter

import pytest
import torch

from tests.support.jobs import Job
from tests.support.models import TinyModels

# Tiny models gain nothing from more threads, which would spin while other tests need the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
gc.freeze()
# The tests start hundreds of processes, and each would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests marked gpu, on one GPU")


def pytest_configure(config):
    """Like a job, the tests take a GPU if they see one. Their references stay on the CPU."""
    config.addinivalue_line("markers", "gpu: it runs on a CPU, and with --gpu on a GPU")
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif torch.cuda.device_count():
        config.option.markexpr = config.option.markexpr or "gpu"
    else:
        raise pytest.UsageError("--gpu: torch finds no GPU")


def pytest_collection_modifyitems(items):
    """Large files go first, and before them the one long test that would else end the run alone."""
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_install.py", -sizes[item.path]))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture
def job(tmp_path, tiny):
    with Job(tmp_path, tiny.folder("llama")) as job:
        yield job
