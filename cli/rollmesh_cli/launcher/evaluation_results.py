"""Keeps a new job from taking the place of an evaluation's results."""

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.runs.jsonl import read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.run_metadata import read_run_metadata


def protect_results(folder: RunDir, config: RunConfig) -> None:
    """Refuses a folder with results, if they or the new job are those of `rollmesh eval`.

    That is a run of no steps. A run that trains evaluates its first weights again by itself.
    """
    if not folder.metadata.exists():
        return
    was_training = bool(read_run_metadata(folder.metadata).config.run.steps)
    if was_training and config.run.steps:
        return
    if read_jsonl(folder.evals) or any(folder.samples.rglob("*-*.jsonl")):
        content = "a run" if was_training else "the results of `rollmesh eval`"
        raise InputError(f"{folder.root} already holds {content}; choose another --run-dir")
