"""Tells the folder, the logs, Prometheus and the trackers what the training loop does."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from rollmesh.runs.jsonl import Record
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.training_warnings import TrainingWarnings
from rollmesh.telemetry.logs import fields, group_id
from rollmesh.v1 import staleness_pb2
from rollmesh_trainer.monitoring.prometheus import Phase, TrainerMetrics
from rollmesh_trainer.monitoring.run_logger import RunLogger, sample_ages
from rollmesh_trainer.monitoring.trackers import Trackers
from rollmesh_trainer.staleness_client import StalenessClient
from rollmesh_trainer.step import Step

log = logging.getLogger(__name__)


class Reporter:
    """Reports the training loop's phases, steps and evaluations."""

    def __init__(
        self,
        folder: RunDir,
        staleness: StalenessClient,
        metrics: TrainerMetrics,
        trackers: Trackers,
        advisor: TrainingWarnings,
    ) -> None:
        self.run_logger = RunLogger(folder)
        self._staleness = staleness
        self._metrics = metrics
        self._trackers = trackers
        self._advisor = advisor
        # With the one thread, it keeps an older list of evaluations from landing after a newer.
        self._listing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "reporter")
        self._evaluations_logged: int | None = None
        self._training_since: float | None = None
        self._training: list[tuple[float, float]] = []

    def enter(self, phase: Phase) -> None:
        """Notes that the trainer's phase has changed."""
        self._metrics.clock.enter(phase)
        if self._training_since is not None:
            self._training.append((self._training_since, time.time()))
        self._training_since = time.time() if phase is Phase.TRAINING else None

    def take_training_spans(self) -> list[tuple[float, float]]:
        """The spans of Unix time spent training since the last call."""
        spans, self._training = self._training, []
        return spans

    async def published(
        self, record: Record, step: Step, batch: staleness_pb2.ClaimBatchResponse
    ) -> None:
        """Reports a step whose weights have been published."""
        for token in batch.tokens:
            about = fields(group=group_id(token.id), slot=token.slot, step=record["step"])
            log.info("trained", extra=about)
        log.info("published", extra=fields(step=record["step"], reward=record["reward"]))
        for warning in self._advisor.on_step(record):
            log.warning("%s", warning, extra=fields(step=record["step"]))
        self._metrics.record_step(record, sample_ages(record["step"], step.groups))
        await asyncio.wrap_future(self._thread.submit(self._trackers.report_step, record))

    async def keep_evaluations_logged(self) -> NoReturn:
        """Logs each evaluation as it finishes, for as long as the run lasts."""
        while True:
            run = self._staleness.run.value
            await self.log_evaluations()
            if not run.holds:
                run = await self._staleness.run.until(lambda state: state.holds)
            await self._staleness.run.wait_for_change(run)

    async def log_evaluations(self) -> None:
        """Brings evals.jsonl and the trackers up to date with the ledger."""
        async with self._listing:
            evaluations = await self._staleness.evaluations()

            def write() -> None:
                self._trackers.report_evaluations(self.run_logger.log_evaluations(evaluations))

            if len(evaluations) != self._evaluations_logged:
                await asyncio.wrap_future(self._thread.submit(write))
                self._evaluations_logged = len(evaluations)
