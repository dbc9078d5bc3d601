"""Puts the router together."""

from rollmesh.rpc.server import Server
from rollmesh.v1 import router_pb2
from rollmesh.v1.router_pb2_grpc import add_RouterServiceServicer_to_server
from rollmesh_router.fleet import Fleet
from rollmesh_router.servicer import RouterServicer


async def serve(server: Server, run_id: str | None) -> None:
    fleet = Fleet()
    add_RouterServiceServicer_to_server(RouterServicer(fleet, run_id), server.grpc)
    try:
        async with server.serving(router_pb2.DESCRIPTOR):
            await server.stopping.wait()
    finally:
        await fleet.close()
