"""The workers that have registered, and their health."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health_pb2

from rollmesh import limits
from rollmesh.errors import Overloaded, Unavailable
from rollmesh.rpc.channels import Channel, health_stub, rollout_stub
from rollmesh.rpc.retry import describe
from rollmesh.tasks import Watched, cancel
from rollmesh_router.policy import Load, least_loaded

log = logging.getLogger(__name__)

_WAIT_FOR_WORKER_S = 30


class Member(Load):
    def __init__(self, address: str, channel: Channel) -> None:
        super().__init__(address)
        self.version = 0
        self.channel = channel
        self.stub = rollout_stub(self.channel)
        self.is_idle = Watched(True)


class Fleet:
    def __init__(self, connect: Callable[[str], Channel]) -> None:
        self._connect = connect
        self._members: dict[str, Member] = {}
        self._monitors: set[asyncio.Task[None]] = set()
        self.healthy = Watched[tuple[Member, ...]](())

    def register(self, address: str, version: int) -> None:
        if address not in self._members:
            if len(self._members) >= limits.MAX_WORKERS:
                raise Overloaded(f"overloaded: the limit is {limits.MAX_WORKERS} workers")
            self._members[address] = Member(address, self._connect(address))
            monitor = asyncio.create_task(self._monitor(self._members[address]))
            self._monitors.add(monitor)
            monitor.add_done_callback(self._monitors.discard)
        self._members[address].version = version

    @asynccontextmanager
    async def assign(self, samples: int, already_tried: Collection[str]) -> AsyncIterator[Member]:
        try:
            async with asyncio.timeout(_WAIT_FOR_WORKER_S):
                member = least_loaded(await self.healthy.until(bool), already_tried)
        except TimeoutError:
            raise Unavailable("no healthy rollout worker has registered with the router") from None
        member.groups += 1
        member.samples += samples
        member.requests_taken += 1
        member.is_idle.set(False)
        try:
            yield member
        finally:
            member.groups -= 1
            member.samples -= samples
            member.is_idle.set(not member.groups)

    async def close(self) -> None:
        await cancel(*self._monitors)

    async def _monitor(self, member: Member) -> None:
        """Keep a worker in the fleet while it is healthy. Keepalive pings find a frozen one."""
        health = health_stub(member.channel)
        async with member.channel:
            cause = "it is not serving"
            try:
                async for reply in health.Watch(health_pb2.HealthCheckRequest()):
                    if reply.status != health_pb2.HealthCheckResponse.SERVING:
                        break
                    if member not in self.healthy.value:
                        log.info("worker %s joined", member.address)
                        self.healthy.set((*self.healthy.value, member))
            except grpc.aio.AioRpcError as error:
                cause = describe(error)
            log.warning("worker %s is out: %s", member.address, cause)
            del self._members[member.address]
            self.healthy.set(tuple(other for other in self.healthy.value if other is not member))
            # Closing the channel would cancel its calls, where they should fail and be retried.
            await member.is_idle.until(bool)
