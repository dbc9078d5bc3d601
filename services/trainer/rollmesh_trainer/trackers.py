"""Copies a run's figures to TensorBoard and to Weights & Biases: `run.report_to`."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Protocol

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError, first_line
from rollmesh.runs.folder import RunFolder
from rollmesh.runs.lines import Line, read_lines

log = logging.getLogger(__name__)

_EVENTS_SUFFIX = ".rollmesh"
_FLUSH_S = 5


class Tracker(Protocol):
    # Whether it starts empty, and so wants the lines from before this process too.
    wants_history: bool

    def write(self, step: int, figures: dict[str, float], time: float | None) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Its events are written anew at each start, so that after a crash each step appears once."""

    wants_history = True

    def __init__(self, folder: RunFolder) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        for events in folder.tensorboard.glob(f"events.*{_EVENTS_SUFFIX}"):
            events.unlink()
        self._writer = SummaryWriter(
            str(folder.tensorboard), flush_secs=_FLUSH_S, filename_suffix=_EVENTS_SUFFIX
        )

    def write(self, step: int, figures: dict[str, float], time: float | None) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step, time)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """The W&B run has the id of ours, so a resume continues it."""

    wants_history = False

    def __init__(self, folder: RunFolder, config: RunConfig, run_id: str) -> None:
        import wandb

        # A reward's arguments may hold a key to some service.
        reward = {"kwargs": True, "parts": {"__all__": {"kwargs"}}}
        private: Any = {"security": True, "reward": reward, "eval": {"__all__": {"reward": reward}}}
        try:
            self._run = wandb.init(
                id=run_id,
                resume="allow",
                project=os.environ.get("WANDB_PROJECT") or "rollmesh",
                dir=folder.root,
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            raise InputError(
                f"run.report_to: W&B cannot start: {first_line(error)} "
                "(set WANDB_API_KEY, or WANDB_MODE=offline)"
            ) from error
        settings = config.model_dump(mode="json", exclude=private)
        self._run.config.update(settings, allow_val_change=True)
        # An evaluation may land after the next step, and W&B's own step cannot go back.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, figures: dict[str, float], time: float | None) -> None:
        self._run.log({"step": step, **figures})

    def close(self) -> None:
        self._run.finish()


class Trackers:
    def __init__(self, trackers: Sequence[Tracker], folder: RunFolder, version: int) -> None:
        self._trackers = list(trackers)
        self._evaluations: set[tuple[str, int]] = set()
        empty = [tracker for tracker in trackers if tracker.wants_history]
        for line in read_lines(folder.metrics) if empty else ():
            if line["step"] <= version:
                self.report_step(line, empty)
        self.report_evaluations(read_lines(folder.evals), empty)

    def report_step(self, line: Line, only: Sequence[Tracker] | None = None) -> None:
        figures = {
            key: value
            for key, value in line.items()
            if isinstance(value, int | float) and key not in ("step", "time")
        }
        self._write(only, line["step"], figures, line["time"])

    def report_evaluations(self, lines: list[Line], only: Sequence[Tracker] | None = None) -> None:
        """Takes all the lines so far, and reports the new ones."""
        for line in lines:
            if (line["name"], line["step"]) not in self._evaluations and line["reward"] is not None:
                self._evaluations.add((line["name"], line["step"]))
                name = f"eval/{line['name']}"
                passes = {f"{name}/{key}": line[key] for key in line if key.startswith("pass@")}
                self._write(only, line["step"], {name: line["reward"]} | passes, None)

    def _write(
        self, only: Sequence[Tracker] | None, step: int, figures: Line, time: float | None
    ) -> None:
        for tracker in list(self._trackers):
            if only is None or tracker in only:
                try:
                    tracker.write(step, figures, time)
                except Exception:
                    # The run's folder has every figure, so this is no reason to end the run.
                    log.exception("%s failed, and gets no more figures", type(tracker).__name__)
                    self._trackers.remove(tracker)


@contextmanager
def open_trackers(
    config: RunConfig, folder: RunFolder, run_id: str, version: int
) -> Iterator[Trackers]:
    """`version` is the published one: a step that was logged beyond it does not count."""
    with ExitStack() as stack:
        trackers: list[Tracker] = []
        if "tensorboard" in config.run.report_to:
            trackers.append(stack.enter_context(closing(TensorBoard(folder))))
        if "wandb" in config.run.report_to:
            trackers.append(stack.enter_context(closing(WeightsAndBiases(folder, config, run_id))))
        yield Trackers(trackers, folder, version)
