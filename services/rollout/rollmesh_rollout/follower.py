"""Keeps the engine on the published weights."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NoReturn

import grpc
import numpy as np

from rollmesh.errors import InputError
from rollmesh.rpc.retry import CALL_TIMEOUT_S, RETRY_PAUSE_S, TRANSIENT, describe
from rollmesh.tasks import Watched
from rollmesh.telemetry.logs import fields
from rollmesh.v1 import generation_pb2, staleness_pb2, weights_pb2, weights_pb2_grpc
from rollmesh.weights.manifest import CorruptWeights, manifest_digest, total_bytes, verify
from rollmesh.weights.transports import Offer, Transport
from rollmesh_rollout.engine import Engine
from rollmesh_rollout.metrics import WorkerMetrics

log = logging.getLogger(__name__)


class WeightFollower:
    def __init__(
        self,
        engine: Engine,
        run: Watched[staleness_pb2.RunState],
        holder: weights_pb2_grpc.WeightsServiceAsyncStub,
        transports: Sequence[Transport],
        metrics: WorkerMetrics,
    ) -> None:
        self._metrics = metrics
        self._engine = engine
        self._run = run
        self._holder = holder
        self._transports = transports
        # A version is fetched and verified here, so that the engine never holds part of one.
        self._staging = memoryview(b"")
        # Its digest is empty until the engine has caught up for the first time.
        self.serving = Watched(generation_pb2.WeightsId())
        metrics.version_lag.set_function(
            lambda: run.value.weights.version - self.serving.value.version
        )

    async def follow(self) -> NoReturn:
        last_problem = ""
        while True:
            run = await self._run.until(lambda run: run.weights != self.serving.value)
            try:
                if run.weights.digest == self._engine.digest:
                    await self._engine.rename_weights(run.weights)
                else:
                    await self._load(run.run_id, run.weights)
            except CorruptWeights as error:
                problem = str(error)
            except grpc.aio.AioRpcError as error:
                if error.code() not in (*TRANSIENT, grpc.StatusCode.NOT_FOUND):
                    raise
                problem = describe(error)
            else:
                self.serving.set(run.weights)
                continue
            if problem != last_problem:
                log.warning("version %d is not to be had yet: %s", run.weights.version, problem)
            last_problem = problem
            await asyncio.sleep(RETRY_PAUSE_S)

    async def _load(self, run_id: str, weights: generation_pb2.WeightsId) -> None:
        started = time.monotonic()
        request = weights_pb2.GetManifestRequest(run_id=run_id, weights=weights)
        description = await self._holder.GetManifest(request, timeout=CALL_TIMEOUT_S)
        manifest = description.manifest
        if manifest_digest(manifest) != weights.digest:
            raise CorruptWeights("the manifest does not match the published digest")
        if len(self._staging) != total_bytes(manifest):
            self._staging = np.empty(total_bytes(manifest), np.uint8).data

        for transport in self._transports:
            if await transport.fetch(Offer(run_id, weights, description), self._staging):
                break
        await asyncio.to_thread(verify, manifest, self._staging)
        try:
            await self._engine.load_weights(weights, manifest, self._staging)
        except ValueError as error:
            raise InputError(f"this worker's model.name is not the trainer's: {error}") from error
        seconds = time.monotonic() - started
        self._metrics.synced(transport.name, len(self._staging), seconds)
        about = fields(version=weights.version, transport=transport.name, seconds=round(seconds, 3))
        log.info("loaded weights", extra=about)
