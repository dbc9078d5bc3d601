"""A worker ends when it alone cannot reach a peer, and waits when nobody can."""

import asyncio
import socket
from contextlib import AsyncExitStack

import pytest

from rollmesh import Credentials
from rollmesh.errors import RunError, Unavailable
from rollmesh.rpc.server import Server
from rollmesh.v1 import router_pb2, router_pb2_grpc, staleness_pb2, staleness_pb2_grpc
from rollmesh_rollout.partition_watchdog import end_if_cut_off


class Peers(staleness_pb2_grpc.StalenessServiceServicer, router_pb2_grpc.RouterServiceServicer):
    def __init__(self, down):
        self.down = down

    async def GetStatus(self, request, context):
        role = staleness_pb2.ROLE_DRIVER if self.down == "trainer" else staleness_pb2.ROLE_TRAINER
        return staleness_pb2.GetStatusResponse(peers=[{"role": role}])

    async def DescribeRun(self, request, context):
        if self.down == "staleness":
            raise Unavailable("the staleness service is down")
        return router_pb2.DescribeRunResponse()


async def watch(unreachable, down):
    server = Server("127.0.0.1:0", Credentials())
    staleness_pb2_grpc.add_StalenessServiceServicer_to_server(Peers(down), server.grpc)
    router_pb2_grpc.add_RouterServiceServicer_to_server(Peers(down), server.grpc)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(server.serving())
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        channels = [
            await stack.enter_async_context(
                server.connect(nowhere if name == unreachable else server.address)
            )
            for name in ("staleness", "router", "trainer")
        ]
        await end_if_cut_off(*channels, limit_s=0.1)


@pytest.mark.parametrize("peer", ["staleness", "trainer"])
async def test_a_worker_that_is_cut_off_ends_and_names_the_peer(peer):
    with pytest.raises(RunError, match=f"the {peer}.* is up, but this worker has not reached it"):
        async with asyncio.timeout(30):
            await watch(unreachable=peer, down=None)


@pytest.mark.parametrize("peer", ["staleness", "trainer", "router", None])
async def test_a_peer_that_is_down_for_all_is_waited_for(peer):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.6):
            await watch(unreachable=peer, down=peer)
