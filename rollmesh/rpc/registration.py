"""A rollout worker's registration with the router."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

from rollmesh.rpc.channels import Channel, router_stub
from rollmesh.rpc.retry import call
from rollmesh.v1.router_pb2 import RegisterRequest

REGISTER_PAUSE_S = 1.0


async def stay_registered(
    router: Channel, run_id: str, address: str, version: Callable[[], Awaitable[int]]
) -> NoReturn:
    """Register once a second. `version` returns the served version, and waits if there is none."""
    stub, request = router_stub(router), RegisterRequest(run_id=run_id, address=address)
    while True:
        request.version = await version()
        request.fleet_size = (await call(stub.Register, request)).fleet_size
        await asyncio.sleep(REGISTER_PAUSE_S)
