import runpy
import signal
import sys

import pytest
import torch

from tests.support.jobs import settings
from tests.support.tools import ROOT


@pytest.fixture
def benchmark(job):
    """Runs `python -m benchmarks.NAME` and returns what it printed."""
    job.add_to_python_path(ROOT)

    def run(name, *flags, status=0):
        program = sys.executable, "-m", f"benchmarks.{name}"
        return job.finish(job.spawn(*flags, program=program), status)

    return run


@pytest.fixture
def benchmark_here(benchmark, job, monkeypatch, capfd):
    """As `benchmark`, but in this process, which has already imported torch."""

    def run(name, *flags, status=0):
        module, threads = f"benchmarks.{name}", torch.get_num_threads()
        monkeypatch.setattr(sys, "argv", [module, *map(str, flags)])
        monkeypatch.delitem(sys.modules, module, raising=False)
        # The job ends whatever carries its mark.
        for variable, value in job.env.items():
            monkeypatch.setenv(variable, value)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            runpy.run_module(module, run_name="__main__")
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            torch.set_num_threads(threads)
            signal.signal(signal.SIGTERM, handler)
        out, err = capfd.readouterr()
        assert code == status and "Traceback" not in err, f"{code}\n{out}\n{err}"
        return out + err

    return run


@pytest.fixture
def small(tiny):
    """The flags that give a benchmark's job a tiny model and three steps."""
    return settings(f"model.name={tiny.folder('llama')}", "run.steps=3")
