"""Copies a run's figures to TensorBoard and to Weights & Biases: `run.report_to`.

Each tracker has a process of its own, which reads the run's folder. The trainer only tells it when
to look, so whatever befalls a tracker can neither stop nor hold the run.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from rollmesh.config.resolve import RunConfig
from rollmesh.runs.jsonl import Record, read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.redaction import redact

log = logging.getLogger(__name__)

# The time that the trackers have for their last figures.
FINISH_S = 20.0
NAMES = {"tensorboard": "TensorBoard", "wandb": "W&B"}


class _Process:
    """It reads its settings, and then a published version each time that there is more to send."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self._name = NAMES[name]
        theirs, self._pipe = os.pipe()
        command = [sys.executable, "-P", "-m", "rollmesh_trainer.monitoring.tracker_process", name]
        # Its stdout is its log. What the library prints is neither JSON nor redacted.
        self._child = subprocess.Popen(command, stdin=theirs, stdout=2, stderr=subprocess.DEVNULL)
        os.close(theirs)
        with suppress(BrokenPipeError), open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps(settings), file=pipe)
        os.set_blocking(self._pipe, False)

    def tell(self, version: int) -> None:
        # One that lags catches up at the next word. `finish` reports one that has died.
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self._pipe, b"%d\n" % version)

    def hang_up(self) -> None:
        os.close(self._pipe)

    def finish(self, deadline: float) -> None:
        try:
            status = self._child.wait(max(0, deadline - time.monotonic()))
            problem = f"ended with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            problem = f"did not finish in {FINISH_S:g} s"
            child = psutil.Process(self._child.pid)
            for process in (child, *child.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._child.wait()
        if problem:
            log.warning(
                "%s %s, and may lack figures; the run's folder has them all", self._name, problem
            )


class Trackers:
    def __init__(self, processes: list[_Process], version: int) -> None:
        self._processes = processes
        self._version = version

    def report_step(self, line: Record) -> None:
        """Once the step is logged and published."""
        self._version = line["step"]
        self._tell()

    def report_evaluations(self, lines: list[Record]) -> None:
        """Once they are logged."""
        if lines:
            self._tell()

    def close(self) -> None:
        # A step that was replayed may have been logged again.
        self._tell()
        processes, self._processes = self._processes, []
        deadline = time.monotonic() + FINISH_S
        for process in processes:
            process.hang_up()
        for process in processes:
            process.finish(deadline)

    def _tell(self) -> None:
        for process in self._processes:
            process.tell(self._version)


@contextmanager
def open_trackers(
    config: RunConfig, folder: RunDir, run_id: str, version: int
) -> Iterator[Trackers]:
    """`version` is the published one: a step that was logged beyond it does not count."""
    processes = []
    for name in dict.fromkeys(config.run.report_to):
        settings = {
            "root": str(folder.root),
            "run_id": run_id,
            "version": version,
            "evaluations": len(read_jsonl(folder.evals)),
            "config": _shown(config),
        }
        try:
            processes.append(_Process(name, settings))
        except OSError as error:
            log.warning("%s cannot start, and the run goes on without it: %s", NAMES[name], error)
    trackers = Trackers(processes, version)
    try:
        yield trackers
    finally:
        trackers.close()


def _shown(config: RunConfig) -> Any:
    """It leaves the machine, so all `kwargs` stay behind: a key there can have any name."""

    def without_kwargs(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_kwargs(inner) for key, inner in value.items() if key != "kwargs"}
        return list(map(without_kwargs, value)) if isinstance(value, list) else value

    return without_kwargs(redact(config.model_dump(mode="json", exclude={"security"})))
