"""The trainer's life: recover, take steps, publish, and leave the folder complete."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import RunError
from rollmesh.rpc.watch import is_over
from rollmesh.runs.jsonl import Record, read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.aio import race
from rollmesh.utils.atomic_io import naming, partial_file, put_in_place
from rollmesh.v1 import generation_pb2, staleness_pb2
from rollmesh_trainer.checkpoint.manager import Checkpoints
from rollmesh_trainer.checkpoint.recovery import rewind
from rollmesh_trainer.checkpoint.saved_models import SavedModels
from rollmesh_trainer.checks.agreement import Agreement
from rollmesh_trainer.checks.run_checks import RunChecks
from rollmesh_trainer.distributed.worker_group import WorkerGroup
from rollmesh_trainer.ingest.journal import Journal, is_spent
from rollmesh_trainer.monitoring.prometheus import Phase
from rollmesh_trainer.monitoring.reporter import Reporter
from rollmesh_trainer.optim.lr_scheduler import Schedule
from rollmesh_trainer.preflight.disk_space import require_disk_space
from rollmesh_trainer.staleness_client import StalenessClient
from rollmesh_trainer.step import Step, StepMetrics
from rollmesh_trainer.watchdog import unless_stuck
from rollmesh_trainer.weight_sync.publisher import WeightPublisher

log = logging.getLogger(__name__)

T = TypeVar("T")


class TrainingLoop:
    def __init__(
        self,
        config: RunConfig,
        worker_group: WorkerGroup,
        tokenizer: Tokenizer,
        ledger: StalenessClient,
        journal: Journal,
        folder: RunDir,
        reporter: Reporter,
        agreement: Agreement,
        stopping: asyncio.Event,
    ) -> None:
        self._config = config
        self._worker_group = worker_group
        self._agreement = agreement
        self._schedule = Schedule(config.optimizer)
        self._models = SavedModels(config, worker_group, tokenizer, folder)
        self._ledger = ledger
        self._journal = journal
        self._folder = folder
        self._stopping = stopping
        self._reporter = reporter
        self._run_logger = reporter.run_logger
        self._checkpoints = Checkpoints(folder.checkpoints, worker_group, config.trainer)
        self._checks = RunChecks(
            config,
            worker_group,
            agreement,
            self._checkpoints,
            self._models,
            folder,
            ledger,
            reporter,
            self._compute,
        )
        self._thread = ThreadPoolExecutor(1, "trainer")
        self.publisher = WeightPublisher(worker_group, config.weights)
        # The version of the backend's weights.
        self._version = 0

    async def run(self) -> bool:
        """Until the run is over or `stopping` is set. Either way it ends with a checkpoint.

        Returns whether it is finished. The ledger says so before the final model is written.
        """
        start = self._ledger.run.value
        self._checkpoints.go_back_to(start.weights.version)
        self._version = self._checkpoints.version
        require_disk_space(
            self._config, self._folder, self._worker_group.parameter_count, start.weights.version
        )
        await self._compute(self._checkpoints.load)
        logged = await asyncio.to_thread(rewind, self._folder, start, self._version)
        await asyncio.to_thread(self._recall_logged_steps)
        has_model = await race(self._train(logged), self._reporter.keep_evaluations_logged())
        await self._save()
        run = await self._ledger.current_state()
        await self._keep_if_best()
        await self._let_go(is_finished=run.phase == staleness_pb2.RUN_PHASE_FINISHED)
        if run.phase == staleness_pb2.RUN_PHASE_FAILED:
            raise RunError(run.failure)
        return bool(has_model) and run.phase == staleness_pb2.RUN_PHASE_FINISHED

    def _recall_logged_steps(self) -> None:
        for line in read_jsonl(self._folder.metrics):
            self._checks.observe(line)
            self._schedule.observe(line, is_to_replay=line["step"] > self._version)

    async def _train(self, logged: int) -> bool:
        """Returns whether it got as far as the final model."""
        published = self._ledger.run.value.weights
        if not await self._replay(published.version, logged):
            return False
        weights = await self.publisher.export(self._version, self._compute)
        if published.digest not in ("", weights.digest):
            log.warning("version %d did not come out bit for bit as before", self._version)
        await self._ledger.publish(weights)
        if self._checkpoints.has_others:
            await self._let_go()
        steps = self._ledger.run.value.steps
        if self._version < steps:
            await self._compute(self._worker_group.claim_memory)
        while self._version < steps:
            started = time.monotonic()
            prepared = await race(self._prepare_next_step(), self._interruption())
            if prepared is None:
                return False
            await self._keep_if_best()
            step, batch = prepared
            await self._finish_step(step, batch, started)
        if steps:
            await self._compute(lambda: self._models.write(self._folder.final))
        await self._checkpoint()
        self._reporter.enter(Phase.HELD)
        await self._interruption()
        return True

    async def _interruption(self) -> None:
        await race(self._stopping.wait(), self._ledger.run.until(is_over))

    async def _replay(self, published: int, logged: int) -> bool:
        """Bring the weights from the last checkpoint up to the published version."""
        await self._export_if_due()
        while self._version < published:
            if self._stopping.is_set():
                return False
            log.info("replaying step %d of %d from the journal", self._version + 1, published)
            started = time.monotonic()
            batch = await self._ledger.claim(self._version)
            step = Step(self._worker_group, self._config, await self._read(batch), self._version)
            await self._compute(step.prepare)
            figures = await self._apply(step, batch)
            if self._version > logged:
                await self._log(step, batch, figures, started)
            await self._export_if_due()
        return True

    async def _prepare_next_step(self) -> tuple[Step, staleness_pb2.ClaimBatchResponse]:
        """All that can be done, and given up, while the weights stay at the published version."""
        self._reporter.enter(Phase.IDLE)
        while not (batch := await self._claim_unless_a_probe_comes()):
            await self._checks.probe(self._version)
        self._reporter.enter(Phase.TRAINING)
        groups = await self._read(batch)
        await self._checks.require_staleness_bound(groups, self._version)
        step = Step(self._worker_group, self._config, groups, self._version)
        try:
            await self._compute(step.prepare)
        except asyncio.CancelledError:
            step.abandon.set()
            raise
        await self._checks.require_agreement(step.comparison, groups, self._version)
        # The weights are about to change, and with them goes the chance.
        await self._checks.probe(self._version)
        self._reporter.enter(Phase.HELD)
        await self._ledger.run.until(
            lambda run: (
                run.weights.digest and run.weights.version == self._version and not run.holds
            )
        )
        return step, batch

    async def _claim_unless_a_probe_comes(self) -> staleness_pb2.ClaimBatchResponse | None:
        """No batch may ever come, if every group is dropped."""
        claim, probe = self._ledger.claim(self._version), self._agreement.until_probe(self._version)
        batch: staleness_pb2.ClaimBatchResponse | None = await race(claim, probe)
        return batch

    async def _keep_if_best(self) -> None:
        """Before the next update, so that a crash cannot come between a score and its model."""
        if self._config.run.steps and self._models.may_be_evaluated(self._version):
            evaluations = await self._ledger.evaluations()
            await self._compute(lambda: self._models.keep_if_best(self._version, evaluations))

    async def _finish_step(
        self, step: Step, batch: staleness_pb2.ClaimBatchResponse, started: float
    ) -> None:
        self._reporter.enter(Phase.TRAINING)
        figures = await self._apply(step, batch)
        self._reporter.enter(Phase.PUBLISHING)
        weights = await self.publisher.export(self._version, self._compute)
        line = await self._log(step, batch, figures, started)
        await self._checks.require_no_collapse()
        await self._ledger.publish(weights)
        await self._reporter.published(line, step, batch)

        await self._checks.require_finite(line)
        self._reporter.enter(Phase.SAVING)
        await self._export_if_due()
        if self._checkpoints.is_due(self._version, self._journal.total_bytes):
            await self._checkpoint()

    async def _apply(self, step: Step, batch: staleness_pb2.ClaimBatchResponse) -> StepMetrics:
        rate = self._rate(self._version + 1, batch)
        figures = await self._compute(lambda: step.finish(rate))
        self._version += 1
        return figures

    async def _log(
        self,
        step: Step,
        batch: staleness_pb2.ClaimBatchResponse,
        figures: StepMetrics,
        started: float,
    ) -> Record:
        def write() -> Record:
            return self._run_logger.log_step(
                self._version,
                step.groups,
                step.advantages,
                self._log_dropped(batch),
                figures,
                learning_rate=self._rate(self._version, batch),
                seconds=time.monotonic() - started,
                training=self._reporter.take_training_spans(),
            )

        line = await asyncio.to_thread(write)
        self._checks.observe(line)
        self._schedule.observe(line, is_to_replay=False)
        return line

    def _log_dropped(self, batch: staleness_pb2.ClaimBatchResponse) -> list[int]:
        """Log the journaled groups that grew too old, and return all the dropped slots."""
        slots = []
        for token in batch.untrained:
            is_too_old = token.reason == staleness_pb2.RELEASE_REASON_TOO_OLD
            if is_too_old and token.id in self._journal:
                self._run_logger.log_dropped(self._journal.read(token.id), token.step, token.detail)
            if is_too_old or token.reason == staleness_pb2.RELEASE_REASON_FILTERED:
                slots.append(token.slot)
        return slots

    def _rate(self, step: int, batch: staleness_pb2.ClaimBatchResponse) -> float:
        return self._schedule.rate(step, batch.planned_steps)

    async def _read(self, batch: staleness_pb2.ClaimBatchResponse) -> list[generation_pb2.Group]:
        return await asyncio.to_thread(lambda: [self._journal.read(t.id) for t in batch.tokens])

    async def _checkpoint(self) -> None:
        if await self._save():
            await self._let_go()

    async def _save(self) -> bool:
        if self._version == self._checkpoints.version:
            return False
        await asyncio.to_thread(self._checkpoints.make_room, self._checks.sound_version())
        await self._compute(lambda: self._checkpoints.save(self._version))
        log.info("wrote the checkpoint of version %d", self._version)
        return True

    async def _let_go(self, *, is_finished: bool = False) -> None:
        """Remove what the checkpoint has replaced.

        The ledger is copied first, so that its copy always has a checkpoint and a journal to fit.
        """
        checkpoint = self._checkpoints.version
        if (await self._ledger.current_state()).weights.version < checkpoint:
            raise RunError(f"the ledger has gone back behind step {checkpoint}; resume the run")
        path = self._folder.ledger_copy
        with partial_file(path) as copy:
            with naming(path):
                await self._ledger.copy_to(copy)
            await self._reporter.log_evaluations()
            await asyncio.to_thread(put_in_place, copy, path)
        sound = self._checks.sound_version(is_finished=is_finished)
        await asyncio.to_thread(self._checkpoints.remove_surplus, sound)
        for token_id in self._journal.token_ids:
            if is_spent(await self._ledger.step_of(token_id), checkpoint):
                await asyncio.to_thread(self._journal.remove, token_id)

    async def _export_if_due(self) -> None:
        await self._compute(lambda: self._models.export_if_due(self._version))

    async def _compute(self, work: Callable[[], T]) -> T:
        result = asyncio.get_running_loop().run_in_executor(self._thread, work)
        limit_s = self._config.trainer.timeout_s
        return await unless_stuck(result, lambda: self._worker_group.progress, limit_s)
