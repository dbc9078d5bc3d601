"""Runs the evaluations that hold a version."""

import asyncio
import logging
import statistics
import time
from typing import NoReturn

import grpc

from rollmesh.client import Client
from rollmesh.config.resolve import RunConfig
from rollmesh.config.schema import EvalSection
from rollmesh.errors import RunError
from rollmesh.rpc.channels import Channel, staleness_stub, trainer_stub
from rollmesh.rpc.retry import BULK_TIMEOUT_S, call, chunks, describe, persistently
from rollmesh.runs.lines import Line, encode_lines, sample_lines
from rollmesh.tasks import Watched, all_of, race
from rollmesh.telemetry.logs import fields, follow_request
from rollmesh.v1 import generation_pb2, staleness_pb2, trainer_pb2
from rollmesh_driver.metrics import DriverMetrics
from rollmesh_driver.pass_at_k import pass_at_k
from rollmesh_driver.requests import Requests

log = logging.getLogger(__name__)

_MIN_IN_FLIGHT = 128


class Evaluator:
    def __init__(
        self,
        config: RunConfig,
        client: Client,
        requests: Requests,
        staleness: Channel,
        trainer: Channel,
        run: Watched[staleness_pb2.RunState],
        metrics: DriverMetrics,
    ) -> None:
        self._metrics = metrics
        self._sections = {section.name: section for section in config.eval}
        self._limits = config.staleness
        self._client = client
        self._requests = requests
        self._staleness = staleness_stub(staleness)
        self._trainer = trainer_stub(trainer)
        self._run = run
        self._run_id = run.value.run_id

    async def serve_holds(self) -> NoReturn:
        while True:
            held = await self._run.until(lambda run: run.holds)
            await self._serve_hold(held.holds[0], held.weights)

    async def _serve_hold(self, name: str, weights: generation_pb2.WeightsId) -> None:
        def is_settled(run: staleness_pb2.RunState) -> bool:
            return run.weights != weights or name not in run.holds

        try:
            await race(self._evaluate(name, weights), self._run.until(is_settled))
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.ABORTED:
                raise
            log.info("evaluation %s starts again: %s", name, describe(error))
        except RunError as error:
            cause = f"the evaluation {name} failed at step {weights.version}: {error}"
            failure = staleness_pb2.FailRunRequest(run_id=self._run_id, cause=cause)
            await call(self._staleness.FailRun, failure)
        await self._run.until(is_settled)

    async def _evaluate(self, name: str, weights: generation_pb2.WeightsId) -> None:
        if name not in self._sections:
            raise RunError("it is in the staleness service's config, but not in the driver's")
        section, started = self._sections[name], time.monotonic()
        row_count = len(self._requests.evaluation_rows(section))
        remaining = iter(range(row_count))
        lines_by_row: dict[int, list[Line]] = {}

        async def take_rows() -> None:
            for index in remaining:
                group = await self._generate(section, index, weights)
                lines_by_row[index] = sample_lines(
                    group, name=name, step=weights.version, row=index
                )

        in_flight = min(row_count, max(_MIN_IN_FLIGHT, self._limits.max_concurrent_groups))
        await all_of(*(take_rows() for _ in range(in_flight)))
        lines = [line for index in range(row_count) for line in lines_by_row[index]]
        await self._record(name, weights.version, await asyncio.to_thread(encode_lines, lines))

        rewards = [line["reward"] for line in lines if line["reward"] is not None]
        by_row = [[line["reward"] for line in of_row] for of_row in lines_by_row.values()]
        result = staleness_pb2.Evaluation(
            name=name,
            weights=weights,
            reward=statistics.fmean(rewards) if rewards else None,
            sample_count=len(lines),
            unscored_count=len(lines) - len(rewards),
            reward_errors=sum(bool(line["reward_error"]) for line in lines),
            pass_at=pass_at_k(by_row, section.pass_reward),
        )
        self._metrics.evaluation_seconds.labels(name).set(time.monotonic() - started)
        release = staleness_pb2.ReleaseHoldRequest(run_id=self._run_id, evaluation=result)
        await call(self._staleness.ReleaseHold, release)

    async def _generate(
        self, section: EvalSection, index: int, weights: generation_pb2.WeightsId
    ) -> generation_pb2.Group:
        request = self._requests.for_evaluation(section, index, weights)
        place = self._requests.evaluation_rows(section)[index].place
        follow_request(request)
        log.info("requested", extra=fields(row=place))
        limit_s = self._limits.group_timeout_s
        for _ in range(self._limits.max_attempts):
            try:
                async with asyncio.timeout(limit_s):
                    reply = await persistently(lambda: self._client.generate(request), limit_s)
                return reply.group
            except TimeoutError:
                cause = f"it ran past staleness.group_timeout_s ({limit_s:g} s)"
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.ABORTED:
                    raise
                cause = error.details() or error.code().name
            log.warning("evaluation %s, %s: %s", section.name, place, cause)
        raise RunError(f"{cause} (the prompt is in {place})")

    async def _record(self, name: str, version: int, data: bytes) -> None:
        async def attempt() -> None:
            pieces = (
                trainer_pb2.RecordEvaluationRequest(
                    run_id=self._run_id, name=name, version=version, chunk=chunk
                )
                for chunk in chunks(data)
            )
            await self._trainer.RecordEvaluation(pieces, timeout=BULK_TIMEOUT_S)

        await persistently(attempt)
