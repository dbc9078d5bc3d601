"""Users' code that is a package."""

import sys

from rollmesh_trainer.algorithms.custom import Functions, try_functions


def test_a_loss_and_an_advantage_may_use_relative_imports(job, monkeypatch):
    monkeypatch.setattr("sys.meta_path", [*sys.meta_path])
    monkeypatch.setattr("sys.path", [*sys.path])
    (package := job.folder / "own_method").mkdir()
    (package / "scales.py").write_text("SCALE = 3")
    (package / "steps.py").write_text(
        "from .scales import SCALE\n"
        "def advantage(rewards): return [SCALE * reward for reward in rewards]\n"
        "def loss(batch): return -SCALE * batch.logprobs * batch.advantages"
    )
    keys = (f"algorithm.{key}=own_method/steps.py:{key}" for key in ("advantage", "loss"))
    try_functions(config := job.load(*keys))
    assert Functions.of(config).advantage([1, 2]) == [3, 6]
