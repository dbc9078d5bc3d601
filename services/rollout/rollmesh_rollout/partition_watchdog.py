"""Ends a worker that is cut off from a peer which the rest of the mesh can reach.

The router would go on giving it groups that it can never finish, and each would hold up a step.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable
from typing import NoReturn, TypeVar

import grpc
from grpc_health.v1 import health_pb2

from rollmesh.errors import RunError
from rollmesh.rpc.channels import Channel, health_stub, router_stub, staleness_stub
from rollmesh.v1 import router_pb2, staleness_pb2

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")

# Longer than the staleness service may go on listing a trainer whose machine has vanished.
CUT_OFF_S = 120.0
_LOOKS = 24
# While all is well. Each look is two calls, from every worker of the fleet.
_CALM_LOOKS = 4
_TIMEOUT_S = 10.0


async def end_if_cut_off(
    staleness: Channel, router: Channel, trainer: Channel, limit_s: float = CUT_OFF_S
) -> NoReturn:
    """A peer that is down for everybody is waited for, so that no finished group is wasted."""
    since = None
    while True:
        await asyncio.sleep(limit_s / (_CALM_LOOKS if since is None else _LOOKS))
        peer = await _peer_out_of_reach(staleness, router, trainer)
        if peer is None:
            since = None
        elif since is None:
            since = time.monotonic()
            log.warning("%s is up, but this worker cannot reach it", peer)
        elif time.monotonic() - since >= limit_s:
            raise RunError(
                f"{peer} is up, but this worker has not reached it for {limit_s:g} s; "
                "check its address, and the network between them"
            )


async def _peer_out_of_reach(staleness: Channel, router: Channel, trainer: Channel) -> str | None:
    # Health checks come first, since a status is too much work for a whole fleet to ask for.
    if await _is_unreachable(staleness):
        ask = router_stub(router).DescribeRun(router_pb2.DescribeRunRequest(), timeout=_TIMEOUT_S)
        return None if isinstance(await _outcome(ask), grpc.StatusCode) else "the staleness service"
    if not await _is_unreachable(trainer):
        return None
    ledger = staleness_stub(staleness)
    status = await _outcome(ledger.GetStatus(staleness_pb2.GetStatusRequest(), timeout=_TIMEOUT_S))
    if isinstance(status, grpc.StatusCode):
        return None
    is_up = any(peer.role == staleness_pb2.ROLE_TRAINER for peer in status.peers)
    return "the trainer" if is_up else None


async def _is_unreachable(peer: Channel) -> bool:
    """A busy peer answers late, which is another code."""
    check = health_stub(peer).Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)
    return await _outcome(check) is grpc.StatusCode.UNAVAILABLE


async def _outcome(call: Awaitable[Reply]) -> Reply | grpc.StatusCode:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        return error.code()
