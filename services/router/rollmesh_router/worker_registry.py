"""The workers that have registered, and their health."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress

import grpc
from grpc_health.v1 import health_pb2

from rollmesh import limits
from rollmesh.errors import Overloaded, Unavailable
from rollmesh.rpc.channels import Channel, health_stub, rollout_stub
from rollmesh.rpc.retry import describe
from rollmesh.utils.aio import Observable, cancel
from rollmesh_router.load_balancer import Load, choose
from rollmesh_router.prefix_index import Mark, PrefixIndex

log = logging.getLogger(__name__)

_WAIT_FOR_WORKER_S = 30
_REGISTRATIONS_PER_S = 64
_LONGEST_REGISTRATION_S = 30
# After a restart, requests wait for this share of the earlier fleet, until this long after the
# first worker is back.
_GATHER_SHARE = 0.9
_GATHER_S = 5


class Member(Load):
    def __init__(self, address: str, channel: Channel, cache: int) -> None:
        super().__init__(address, cache=cache)
        self.version = 0
        self.channel = channel
        self.stub = rollout_stub(self.channel)
        self.is_idle = Observable(True)
        self.has_left = asyncio.Event()


class WorkerRegistry:
    def __init__(self, connect: Callable[[str], Channel]) -> None:
        self._connect = connect
        self._members: dict[str, Member] = {}
        self._monitors: set[asyncio.Task[None]] = set()
        self._prefixes = PrefixIndex()
        self._caches = itertools.count()
        # By address, in the order in which they joined.
        self.healthy = Observable[dict[str, Member]]({})
        # Of the requests whose prefix some worker holds, those that went there, and the others.
        self.followed = self.diverted = 0
        self._has_routed = False
        self._first_joined_at = math.inf
        self._earlier_size = 0

    async def register(self, address: str, version: int, earlier_size: int) -> None:
        """Late replies pace a large fleet. Unlike a longer pause, they end when the router does."""
        if address not in self._members:
            if len(self._members) >= limits.MAX_WORKERS:
                raise Overloaded(f"overloaded: the limit is {limits.MAX_WORKERS} workers")
            self._members[address] = Member(address, self._connect(address), next(self._caches))
            monitor = asyncio.create_task(self._monitor(self._members[address]))
            self._monitors.add(monitor)
            monitor.add_done_callback(self._monitors.discard)
        member = self._members[address]
        self._earlier_size = max(self._earlier_size, earlier_size)
        if member.version != version:
            # No request uses a cache that older weights made.
            member.version, member.cache = version, next(self._caches)
        # A worker pauses for a second between two calls.
        wait_s = min(len(self._members) / _REGISTRATIONS_PER_S - 1, _LONGEST_REGISTRATION_S)
        if wait_s > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await member.has_left.wait()

    @asynccontextmanager
    async def assign(
        self, samples: int, marks: Sequence[Mark], already_tried: Collection[str]
    ) -> AsyncIterator[Member]:
        if not self._has_routed:
            await self._gather()
        healthy = self.healthy.value or await self._first_healthy()
        holders, share_held = self._prefixes.holders(marks, healthy)
        member = choose(healthy.values(), holders, share_held, already_tried)
        self._prefixes.record(marks, member)
        if member in holders:
            self.followed += 1
        elif holders:
            self.diverted += 1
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

    async def _gather(self) -> None:
        """A request never moves, so the first workers to return would keep the whole backlog."""
        await self._first_healthy()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._first_joined_at + _GATHER_S - time.monotonic()):
                await self.healthy.until(
                    lambda back: self._has_routed or len(back) >= _GATHER_SHARE * self._earlier_size
                )
        if not self._has_routed:
            self._has_routed = True
            self.healthy.set(self.healthy.value)

    async def _first_healthy(self) -> dict[str, Member]:
        try:
            async with asyncio.timeout(_WAIT_FOR_WORKER_S):
                return await self.healthy.until(bool)
        except TimeoutError:
            raise Unavailable("no healthy rollout worker has registered with the router") from None

    async def _monitor(self, member: Member) -> None:
        """Keep a worker in the fleet while it is healthy. Keepalive pings find a frozen one."""
        health = health_stub(member.channel)
        async with member.channel:
            cause = "it is not serving"
            try:
                async for reply in health.Watch(health_pb2.HealthCheckRequest()):
                    if reply.status != health_pb2.HealthCheckResponse.SERVING:
                        break
                    if member.address not in self.healthy.value:
                        log.info("worker %s joined", member.address)
                        self._first_joined_at = min(self._first_joined_at, time.monotonic())
                        self.healthy.set(self.healthy.value | {member.address: member})
            except grpc.aio.AioRpcError as error:
                cause = describe(error)
            log.warning("worker %s is out: %s", member.address, cause)
            del self._members[member.address]
            member.has_left.set()
            self.healthy.value.pop(member.address, None)
            # Closing the channel would cancel its calls, where they should fail and be retried.
            await member.is_idle.until(bool)
