"""Copies a run's metrics to TensorBoard and to Weights & Biases: `run.report_to`.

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

# The time that the trackers have for their last metrics.
FINISH_S = 20.0
NAMES = {"tensorboard": "TensorBoard", "wandb": "W&B"}


class _TrackerProcess:
    """A tracker's process. It reads its settings, then a version whenever there is more to send."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self._name = NAMES[name]
        read_end, self._pipe = os.pipe()
        command = [sys.executable, "-P", "-m", "rollmesh_trainer.monitoring.tracker_process", name]
        # Its stdout is its log. What the library prints is neither JSON nor redacted.
        self._child = subprocess.Popen(command, stdin=read_end, stdout=2, stderr=subprocess.DEVNULL)
        os.close(read_end)
        with suppress(BrokenPipeError), open(self._pipe, "w", closefd=False) as pipe:
            print(json.dumps(settings), file=pipe)
        os.set_blocking(self._pipe, False)

    def notify(self, version: int) -> None:
        # One that lags catches up at the next version. `finish` reports one that has died.
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self._pipe, b"%d\n" % version)

    def close_pipe(self) -> None:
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
                "%s %s, and may lack metrics; the run's folder has them all", self._name, problem
            )


class Trackers:
    """The processes of a run's trackers."""

    def __init__(self, processes: list[_TrackerProcess], version: int) -> None:
        self._processes = processes
        self._version = version

    def report_step(self, record: Record) -> None:
        """Has them send a step, once it is logged and published."""
        self._version = record["step"]
        self._notify()

    def report_evaluations(self, records: list[Record]) -> None:
        """Has them send evaluations, once those are logged."""
        if records:
            self._notify()

    def close(self) -> None:
        """Waits up to `FINISH_S` for them to send the rest, and then ends them."""
        # A step that was replayed may have been logged again.
        self._notify()
        processes, self._processes = self._processes, []
        deadline = time.monotonic() + FINISH_S
        for process in processes:
            process.close_pipe()
        for process in processes:
            process.finish(deadline)

    def _notify(self) -> None:
        for process in self._processes:
            process.notify(self._version)


@contextmanager
def open_trackers(
    config: RunConfig, folder: RunDir, run_id: str, version: int
) -> Iterator[Trackers]:
    """Starts the run's trackers. A step logged beyond `version`, the published one, is not sent."""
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
            processes.append(_TrackerProcess(name, settings))
        except OSError as error:
            log.warning("%s cannot start, and the run goes on without it: %s", NAMES[name], error)
    trackers = Trackers(processes, version)
    try:
        yield trackers
    finally:
        trackers.close()


def _shown(config: RunConfig) -> Any:
    """The config as trackers get it: without any `kwargs`, where a secret can have any name."""

    def without_kwargs(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_kwargs(inner) for key, inner in value.items() if key != "kwargs"}
        return list(map(without_kwargs, value)) if isinstance(value, list) else value

    return without_kwargs(redact(config.model_dump(mode="json", exclude={"security"})))
