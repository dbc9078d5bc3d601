"""RouterService: forwards requests unchanged."""

import asyncio
import logging
from collections.abc import AsyncIterator

import grpc

from rollmesh.errors import InvalidArgument, Unavailable, require_run
from rollmesh.limits import MAX_GROUP_SIZE
from rollmesh.rpc.channels import is_address
from rollmesh.rpc.retry import RETRY_PAUSE_S, describe
from rollmesh.rpc.server import Context
from rollmesh.v1 import router_pb2 as pb
from rollmesh.v1.generation_pb2 import GenerateRequest, GenerateResponse, GenerateStreamResponse
from rollmesh.v1.router_pb2_grpc import RouterServiceServicer
from rollmesh_router.fleet import Fleet

log = logging.getLogger(__name__)

_MAX_TRIES = 3
_WORKER_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class RouterServicer(RouterServiceServicer):
    def __init__(self, fleet: Fleet, run_id: str | None) -> None:
        self._fleet = fleet
        self._run_id = run_id

    async def Generate(self, request: GenerateRequest, context: Context) -> GenerateResponse:
        tried: list[str] = []
        while True:
            try:
                async with self._fleet.assign(_load(request), tried) as worker:
                    # Cancelling this await cancels the call.
                    return await worker.stub.Generate(request, timeout=context.time_remaining())
            except grpc.aio.AioRpcError as error:
                await _prepare_retry(error, worker.address, tried)

    async def GenerateStream(
        self, request: GenerateRequest, context: Context
    ) -> AsyncIterator[GenerateStreamResponse]:
        tried: list[str] = []
        while True:
            try:
                async with self._fleet.assign(_load(request), tried) as worker:
                    events = worker.stub.GenerateStream(request, timeout=context.time_remaining())
                    try:
                        async for event in events:
                            yield event
                        return
                    finally:
                        events.cancel()
            except grpc.aio.AioRpcError as error:
                await _prepare_retry(error, worker.address, tried)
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
        return pb.ListWorkersResponse(
            workers=[
                pb.Worker(
                    address=worker.address,
                    version=worker.version,
                    groups_in_flight=worker.groups,
                    samples_in_flight=worker.samples,
                )
                for worker in self._fleet.healthy.value
            ]
        )


def _load(request: GenerateRequest) -> int:
    """An absurd size is the worker's to refuse, and must not skew the balance meanwhile."""
    return min(max(request.group_size, 1), MAX_GROUP_SIZE)


async def _prepare_retry(error: grpc.aio.AioRpcError, address: str, tried: list[str]) -> None:
    """Raise, unless the request should start again."""
    if error.code() not in _WORKER_LOST:
        raise error
    log.warning("lost a request on worker %s: %s", address, describe(error))
    tried.append(address)
    if len(tried) == _MAX_TRIES:
        raise Unavailable(f"lost the request on {', '.join(tried)}: {error.details()}")
    # By then the fleet has heard of a worker that died.
    await asyncio.sleep(RETRY_PAUSE_S)
