"""Ends a worker that a network partition has cut off from a peer that the others can reach.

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
# Probes within that time.
_PROBES = 24
# While all is well. Each probe is two calls, from every worker of the fleet.
_HEALTHY_PROBES = 4
_TIMEOUT_S = 10.0


async def end_if_cut_off(
    staleness: Channel, router: Channel, trainer: Channel, limit_s: float = CUT_OFF_S
) -> NoReturn:
    """Raise `RunError` once a partition has lasted `limit_s`.

    A peer that is down for everybody is waited for, so that no finished group is wasted.
    """
    since = None
    while True:
        await asyncio.sleep(limit_s / (_HEALTHY_PROBES if since is None else _PROBES))
        peer = await _partitioned_peer(staleness, router, trainer)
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


async def _partitioned_peer(staleness: Channel, router: Channel, trainer: Channel) -> str | None:
    # Health checks come first, since a status is too much work for a whole fleet to reply for.
    if await _is_unreachable(staleness):
        reply = router_stub(router).DescribeRun(router_pb2.DescribeRunRequest(), timeout=_TIMEOUT_S)
        return (
            None
            if isinstance(await _reply_or_code(reply), grpc.StatusCode)
            else "the staleness service"
        )
    if not await _is_unreachable(trainer):
        return None
    ledger = staleness_stub(staleness)
    status = await _reply_or_code(
        ledger.GetStatus(staleness_pb2.GetStatusRequest(), timeout=_TIMEOUT_S)
    )
    if isinstance(status, grpc.StatusCode):
        return None
    is_up = any(peer.role == staleness_pb2.ROLE_TRAINER for peer in status.peers)
    return "the trainer" if is_up else None


async def _is_unreachable(peer: Channel) -> bool:
    """Only UNAVAILABLE counts: a busy peer is late, which is another code."""
    check = health_stub(peer).Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)
    return await _reply_or_code(check) is grpc.StatusCode.UNAVAILABLE


async def _reply_or_code(call: Awaitable[Reply]) -> Reply | grpc.StatusCode:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        return error.code()
