"""Watches the run's state on the staleness service."""

from __future__ import annotations

import asyncio
import logging
from typing import NoReturn

import grpc

from rollmesh.rpc.retry import RETRY_PAUSE_S, call, describe_rpc_error, is_transient
from rollmesh.utils.aio import Observable
from rollmesh.v1 import staleness_pb2 as pb
from rollmesh.v1 import staleness_pb2_grpc

log = logging.getLogger(__name__)


async def watch_run(
    staleness: staleness_pb2_grpc.StalenessServiceAsyncStub,
    state: Observable[pb.RunState],
    peer: pb.Peer,
) -> NoReturn:
    """Keep `state` up to date. Raises if the service stays unreachable, or serves another run."""
    run_id = state.value.run_id
    request = pb.WatchVersionRequest(run_id=run_id, peer=peer)
    while True:
        try:
            async for reply in staleness.WatchVersion(request):
                state.set(reply.run)
        except grpc.aio.AioRpcError as error:
            if not is_transient(error):
                raise
            log.info("lost the staleness service: %s", describe_rpc_error(error))
        await asyncio.sleep(RETRY_PAUSE_S)
        await call(staleness.GetStatus, pb.GetStatusRequest(run_id=run_id))


def is_over(run: pb.RunState) -> bool:
    """Whether the run has finished or failed."""
    return run.phase != pb.RUN_PHASE_RUNNING
