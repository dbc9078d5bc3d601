"""The router's entry point."""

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
    """Run the router until the server stops. Only `DescribeRun` needs the staleness service."""
    async with AsyncExitStack() as stack:
        stub = None
        if staleness:
            stub = staleness_stub(await stack.enter_async_context(server.connect(staleness)))
        workers = WorkerRegistry(partial(server.connect, large_messages=False))
        stack.push_async_callback(workers.close)
        servicer = RouterServicer(workers, stub, RouterMetrics(server.registry, workers), run_id)
        add_RouterServiceServicer_to_server(servicer, server.grpc)
        async with server.serving(router_pb2.DESCRIPTOR):
            await server.stopping.wait()
