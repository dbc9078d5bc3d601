"""Puts the router together."""

from contextlib import AsyncExitStack
from functools import partial

from rollmesh.rpc.channels import staleness_stub
from rollmesh.rpc.server import Server
from rollmesh.v1 import router_pb2
from rollmesh.v1.router_pb2_grpc import add_RouterServiceServicer_to_server
from rollmesh_router.metrics import RouterMetrics
from rollmesh_router.servicer import RouterServicer
from rollmesh_router.worker_registry import WorkerRegistry


async def serve(server: Server, *, staleness: str | None, run_id: str | None) -> None:
    """The staleness service is asked only on behalf of `DescribeRun`."""
    async with AsyncExitStack() as stack:
        ledger = None
        if staleness:
            ledger = staleness_stub(await stack.enter_async_context(server.connect(staleness)))
        fleet = WorkerRegistry(partial(server.connect, takes_bulk=False))
        stack.push_async_callback(fleet.close)
        servicer = RouterServicer(fleet, ledger, RouterMetrics(server.registry, fleet), run_id)
        add_RouterServiceServicer_to_server(servicer, server.grpc)
        async with server.serving(router_pb2.DESCRIPTOR):
            await server.stopping.wait()
