"""RouterService: forwards requests unchanged."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from rollmesh.errors import FailedPrecondition, InvalidArgument, Unavailable, require_run
from rollmesh.limits import MAX_GROUP_SIZE
from rollmesh.rpc.addresses import is_address
from rollmesh.rpc.retry import RETRY_PAUSE_S, TRANSIENT, describe
from rollmesh.rpc.server import Context
from rollmesh.telemetry.logs import fields, follow_request
from rollmesh.v1 import router_pb2 as pb
from rollmesh.v1 import staleness_pb2_grpc
from rollmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse, GenerateStreamResponse
from rollmesh.v1.router_pb2_grpc import RouterServiceServicer
from rollmesh.v1.staleness_pb2 import GetStatusRequest
from rollmesh_router.fleet import Fleet, Member
from rollmesh_router.metrics import RouterMetrics

log = logging.getLogger(__name__)

_MAX_TRIES = 3
_STATUS_TIMEOUT_S = 5
_WORKER_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class RouterServicer(RouterServiceServicer):
    def __init__(
        self,
        fleet: Fleet,
        ledger: staleness_pb2_grpc.StalenessServiceAsyncStub | None,
        metrics: RouterMetrics,
        run_id: str | None,
    ) -> None:
        self._fleet = fleet
        self._ledger = ledger
        self._metrics = metrics
        self._run_id = run_id

    async def Generate(self, request: GenerateRequest, context: Context) -> GenerateResponse:
        tried: list[str] = []
        while True:
            try:
                async with self._assign(request, tried) as worker:
                    # Cancelling this await cancels the call.
                    return await worker.stub.Generate(request, timeout=context.time_remaining())
            except grpc.aio.AioRpcError as error:
                await self._prepare_retry(error, worker.address, tried)

    async def GenerateStream(
        self, request: GenerateRequest, context: Context
    ) -> AsyncIterator[GenerateStreamResponse]:
        tried: list[str] = []
        while True:
            try:
                async with self._assign(request, tried) as worker:
                    events = worker.stub.GenerateStream(request, timeout=context.time_remaining())
                    try:
                        async for event in events:
                            yield event
                        return
                    finally:
                        events.cancel()
            except grpc.aio.AioRpcError as error:
                await self._prepare_retry(error, worker.address, tried)
            yield GenerateStreamResponse(restarted=True)

    async def Register(self, request: pb.RegisterRequest, context: Context) -> pb.RegisterResponse:
        require_run(request.run_id, self._run_id or request.run_id)
        if not is_address(request.address):
            raise InvalidArgument("address must be host:port")
        self._fleet.register(request.address, request.version)
        return pb.RegisterResponse()

    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        return pb.ListWorkersResponse(workers=self._workers())

    async def DescribeRun(
        self, request: pb.DescribeRunRequest, context: Context
    ) -> pb.DescribeRunResponse:
        if self._ledger is None:
            raise FailedPrecondition(
                "this router was started without --staleness; ask the staleness service itself"
            )
        try:
            status = await self._ledger.GetStatus(
                GetStatusRequest(run_id=self._run_id or ""), timeout=_STATUS_TIMEOUT_S
            )
        except grpc.aio.AioRpcError as error:
            if error.code() not in TRANSIENT:
                raise
            raise Unavailable(f"the staleness service is down: {error.details()}") from error
        return pb.DescribeRunResponse(status=status, workers=self._workers())

    def _workers(self) -> list[pb.Worker]:
        return [
            pb.Worker(
                address=worker.address,
                version=worker.version,
                groups_in_flight=worker.groups,
                samples_in_flight=worker.samples,
            )
            for worker in self._fleet.healthy.value
        ]

    @asynccontextmanager
    async def _assign(self, request: GenerateRequest, tried: list[str]) -> AsyncIterator[Member]:
        follow_request(request)
        # An absurd size is the worker's to refuse, and must not skew the balance meanwhile.
        load = min(max(request.group_size, 1), MAX_GROUP_SIZE)
        async with self._fleet.assign(load, tried) as worker:
            log.info("routed", extra=fields(worker=worker.address))
            yield worker

    async def _prepare_retry(
        self, error: grpc.aio.AioRpcError, address: str, tried: list[str]
    ) -> None:
        """Raise, unless the request should start again."""
        if error.code() not in _WORKER_LOST:
            raise error
        log.warning("lost a request on worker %s: %s", address, describe(error))
        self._metrics.lost.inc()
        tried.append(address)
        if len(tried) == _MAX_TRIES:
            raise Unavailable(f"lost the request on {', '.join(tried)}: {error.details()}")
        # By then the fleet has heard of a worker that died.
        await asyncio.sleep(RETRY_PAUSE_S)
