"""Takes a run's folder back to what its ledger has published."""

import itertools
import logging
from pathlib import Path

from rollmesh.errors import InputError, RunError
from rollmesh.runs.jsonl import Columns, Record, encode_lines, read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.samples import METRICS_COLUMNS, numbered_files
from rollmesh.utils.atomic_io import remove_folder, remove_unfinished, write_atomically
from rollmesh.v1.staleness_pb2 import RunState

log = logging.getLogger(__name__)


def remove_leftovers(folder: RunDir) -> None:
    """Those of an earlier trainer's writes. Half a checkpoint may be what has filled the disk."""
    for path in (folder.record, *folder.outputs()):
        if path != folder.ledger:
            remove_unfinished(path)


def rewind(folder: RunDir, run: RunState, checkpoint: int) -> int:
    """Forget what was logged but not published, and return the last step that stays logged.

    That is earlier than the published one if a step that will be replayed has lost a line.
    """
    published = run.weights.version
    metrics = _by_step(folder.metrics, METRICS_COLUMNS)
    timeline = _by_step(folder.timeline, {"step": int})
    if metrics and not run.weights.digest:
        raise RunError(f"{folder.root} has {len(metrics)} steps, but the run's ledger is empty")
    if warning := steps_lost(max(metrics, default=0), published):
        log.warning("%s", warning)

    def is_logged(step: int) -> bool:
        has_lines = step in metrics and step in timeline
        return has_lines and _count(folder.trained_samples(step)) == metrics[step]["sample_count"]

    replayed = range(checkpoint + 1, published + 1)
    logged = max(itertools.takewhile(is_logged, replayed), default=checkpoint)
    _remove_later(folder, published)
    for path, lines in ((folder.timeline, timeline), (folder.metrics, metrics)):
        write_atomically(path, encode_lines(lines[step] for step in lines if step <= logged))
    return logged


def steps_lost(logged: int, published: int) -> str | None:
    """A step is logged before it is published, so only a wider gap shows a loss."""
    if logged <= published + 1:
        return None
    return f"the ledger has lost the steps from {published + 1} to {logged}; they are taken again"


def _remove_later(folder: RunDir, published: int) -> None:
    for place in (folder.samples, *folder.samples.glob("eval/*/")):
        for step, path in numbered_files(place).items():
            if step > published:
                path.unlink()
    for path in folder.exports.glob("step-*"):
        if (number := path.name.removeprefix("step-")).isdecimal() and int(number) > published:
            remove_folder(path)


def _by_step(path: Path, columns: Columns) -> dict[int, Record]:
    try:
        lines = read_jsonl(path, columns=columns)
        for number, (line, following) in enumerate(itertools.pairwise(lines), start=1):
            if following["step"] <= line["step"]:
                raise InputError(f"{path}, line {number} or the next: damaged: out of order")
    except InputError as error:
        raise InputError(f"{error}. Remove that line, and resume") from None
    return {line["step"]: line for line in lines}


def _count(path: Path) -> int | None:
    try:
        return len(read_jsonl(path))
    except InputError as error:
        log.warning("%s; the step is logged again", error)
        return None
