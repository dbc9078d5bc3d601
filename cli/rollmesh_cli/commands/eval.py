"""`rollmesh eval`: a run of no steps, so that a model scores exactly as it would in training."""

import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from rollmesh.config.resolve import ResolvedAlgorithm, RunConfig
from rollmesh.config.sections.algorithm import AlgorithmSection
from rollmesh.errors import InputError
from rollmesh.runs.jsonl import Record, encode_lines, read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh_cli.launcher.job import launch
from rollmesh_cli.ui.failures import evaluation_counts


def evaluate(config: RunConfig, run_dir: Path | None, *, as_json: bool) -> int:
    """Returns the exit status."""
    if not config.eval:
        raise InputError("the config has no [[eval]] table, so there is nothing to evaluate")
    scratch = tempfile.TemporaryDirectory(prefix="rollmesh-eval-")
    with nullcontext(run_dir) if run_dir else scratch as folder, redirect_stdout(sys.stderr):
        status = launch(_without_training(config), Path(folder), resume=False, with_driver=True)
        lines = read_jsonl(RunDir(Path(folder)).evals)
    for line in lines:
        print(encode_lines([line]).decode() if as_json else f"{_summary(line)}\n", end="")
    return status


def _without_training(config: RunConfig) -> RunConfig:
    idle = dict(AlgorithmSection()) | {"skips_flat_groups": True, "trains_unscored": True}
    return config.model_copy(
        update={
            "run": config.run.model_copy(update={"steps": 0, "report_to": ()}),
            "algorithm": ResolvedAlgorithm.model_validate(idle),
            "teacher": None,
        }
    )


def _summary(line: Record) -> str:
    reward = "none" if line["reward"] is None else f"{line['reward']:.3f}"
    passes = [f"{key} {value:.3f}" for key, value in line.items() if key.startswith("pass@")]
    facts = [f"reward {reward}", *passes, evaluation_counts(line)]
    return f"{line['name']}: {', '.join(facts)}"
