"""Sends a version from the ranks' devices to all servers at once.

NCCL can deadlock when two communicators use one GPU together. So a broadcast takes the place of one
of the trainer's operations, and within it gathering and sending take turns.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NoReturn

import torch
from torch import Tensor

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import Aborted, FailedPrecondition, NotFound, StatusError, first_line
from rollmesh.rpc.addresses import is_loopback, local_ip_towards
from rollmesh.utils.aio import Observable, race, to_daemon_thread
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.broadcast import (
    TIMEOUT_S,
    BroadcastGroup,
    NcclGroup,
    aligned,
    plan_rounds,
    round_bytes,
)
from rollmesh.weights.buckets import in_buckets
from rollmesh.weights.devices import describe_devices
from rollmesh.weights.manifest import tensor_bytes
from rollmesh_trainer.distributed.worker_group import WorkerGroup
from rollmesh_trainer.watchdog import ComputeThread
from rollmesh_trainer.weight_sync.publisher import LiveWeights, WeightPublisher

log = logging.getLogger(__name__)

# For the workers that took the last version to ask for the next. They hear of it at once.
_ASKING_S = 5.0


@dataclass(eq=False)
class _Receiver:
    """One worker's call for one version."""

    request: pb.OpenBroadcastRequest
    # The trainer's address on the route to it.
    host: str
    # The invitation, and then None once all is sent. Or an error.
    replies: asyncio.Queue[pb.OpenBroadcastResponse | StatusError | None] = field(
        default_factory=asyncio.Queue
    )
    is_ready: asyncio.Event = field(default_factory=asyncio.Event)
    has_left: asyncio.Event = field(default_factory=asyncio.Event)
    # Whether the sending has begun, or None while that is open.
    has_begun: Observable[bool | None] = field(default_factory=lambda: Observable(None))


class _Failed(Exception):
    """A broadcast that cannot be completed."""


class WeightBroadcaster:
    """Collects the workers that ask for the ranks' present weights, and serves them together."""

    def __init__(
        self,
        config: RunConfig,
        worker_group: WorkerGroup,
        publisher: WeightPublisher,
        compute: ComputeThread,
    ) -> None:
        self._config = config
        self._worker_group = worker_group
        self._publisher = publisher
        self._compute = compute
        self._device = worker_group.ranks.device
        self._waiting = Observable[list[_Receiver]]([])
        self._invited: dict[str, _Receiver] = {}
        self._turn = asyncio.Lock()
        self._group: BroadcastGroup | NcclGroup | None = None
        server = config.rollout.engine_spec.server
        self._calls_nccl = bool(server and server.calls_nccl)
        # The workers that the next version waits for, and the last version that they were sent.
        self._regulars: set[str] = set()
        self._sent_digest = ""

    async def run(self) -> NoReturn:
        """Serve workers that start, restart or lag, after the operation that is running."""
        while True:
            await self._waiting.until(bool)
            async with self._turn:
                if self._waiting.value:
                    await self._in_place_of_an_operation(self._broadcast)

    async def deliver(self) -> None:
        """Send a version that has just been published, before a gradient keeps the ranks busy."""
        # One worker's failure calls the first try off for all.
        for _ in range(2):
            async with self._turn:
                live = self._publisher.live
                if self._regulars and live and live.digest != self._sent_digest:
                    await self._in_place_of_an_operation(self._broadcast)

    async def receive(
        self, request: pb.OpenBroadcastRequest
    ) -> AsyncGenerator[pb.OpenBroadcastResponse, None]:
        """A worker's part in the next broadcast. It leaves by closing the stream."""
        self._require_suitable(request)
        self._publisher.require_live(request.weights)
        receiver = _Receiver(request, await asyncio.to_thread(local_ip_towards, request.worker))
        self._waiting.set([*self._waiting.value, receiver])
        try:
            while (reply := await receiver.replies.get()) is not None:
                if isinstance(reply, StatusError):
                    raise reply
                yield reply
        finally:
            receiver.has_left.set()
            self._waiting.set([each for each in self._waiting.value if each is not receiver])

    async def begin(self, request: pb.BroadcastRequest) -> None:
        """Note that a worker's server has paused, and return once all have."""
        receiver = self._invited.get(request.worker)
        if not (receiver and self._group and self._group.invitation.group == request.group):
            raise NotFound("that group is not open")
        receiver.is_ready.set()
        if not await receiver.has_begun.until(lambda value: value is not None):
            raise Aborted("the broadcast was called off")

    @cached_property
    def _devices(self) -> pb.Devices:
        return pb.Devices(**describe_devices([self._device.index] * (self._device.type == "cuda")))

    def _require_suitable(self, request: pb.OpenBroadcastRequest) -> None:
        if not self._config.may_broadcast:
            raise FailedPrecondition("the trainer's config does not allow a broadcast")
        ours, theirs = self._devices, request.devices
        if self._config.weights.transport == "auto":
            ask = 'set weights.transport = "broadcast"'
            # A group opens ports that have no credentials, so only the operator may expose them.
            if not is_loopback(request.worker):
                raise FailedPrecondition(
                    f"the worker is not on loopback; on a private network, {ask}"
                )
            if not theirs.library:
                raise FailedPrecondition(
                    f"the server's NCCL is unknown; if it has {ours.library}, {ask}"
                )
        if theirs.library not in ("", ours.library):
            raise FailedPrecondition(
                f"the trainer has {ours.library} and the server has {theirs.library}; run both on "
                "GPUs, with one release of the nvidia-nccl package in both environments"
            )

    async def _in_place_of_an_operation(self, work: Callable[[], Awaitable[None]]) -> None:
        loop, is_held, is_over = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

        def hold() -> None:
            loop.call_soon_threadsafe(is_held.set)
            is_over.wait()

        async def work_once_held() -> None:
            await is_held.wait()
            await work()

        try:
            await race(self._compute(hold), work_once_held())
        finally:
            is_over.set()

    async def _broadcast(self) -> None:
        live = self._publisher.live
        assert live is not None
        if live.digest != self._sent_digest and self._publisher.is_current(live):
            with suppress(TimeoutError):
                async with asyncio.timeout(_ASKING_S):
                    await self._waiting.until(lambda them: self._regulars <= _workers(them))
            self._regulars &= _workers(self._waiting.value)
        if not (receivers := self._admit(live)):
            return
        try:
            await self._send(live, receivers)
        except _Failed as failure:
            log.warning("the broadcast of version %d failed: %s", live.version, failure)
            # Once the sending has begun, every server has to start again.
            lost = [r for r in receivers if r.has_left.is_set() or r.has_begun.value]
            self._regulars -= _workers(lost or [r for r in receivers if not r.is_ready.is_set()])
            for receiver in receivers:
                receiver.has_begun.set(bool(receiver.has_begun.value))
                receiver.replies.put_nowait(Aborted(f"the broadcast failed: {failure}"))
            await self._close_group()
        else:
            self._regulars |= _workers(receivers)
            self._sent_digest = live.digest
            for receiver in receivers:
                receiver.replies.put_nowait(None)
        finally:
            self._invited = {}

    def _admit(self, live: LiveWeights) -> list[_Receiver]:
        """Take all waiting workers, and send those away that cannot have this broadcast."""
        admitted: dict[str, _Receiver] = {}
        gpus = set(self._devices.gpus)
        for receiver in self._waiting.value:
            request, refuse = receiver.request, receiver.replies.put_nowait
            if request.weights.digest != live.digest or not self._publisher.is_current(live):
                refuse(NotFound(f"the trainer has gone past version {request.weights.version}"))
            elif request.worker in admitted:
                refuse(Aborted("that worker has another call open"))
            elif not gpus.isdisjoint(request.devices.gpus):
                refuse(
                    FailedPrecondition("its server shares a GPU with the trainer or another one")
                )
            else:
                gpus.update(request.devices.gpus)
                admitted[request.worker] = receiver
        self._waiting.set([])
        self._invited = dict(sorted(admitted.items()))
        return list(self._invited.values())

    async def _send(self, live: LiveWeights, receivers: list[_Receiver]) -> None:
        async def with_all(work: Awaitable[object]) -> None:
            """Wait for something that needs every server, which may never end without one."""
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    await race(work, *(each.has_left.wait() for each in receivers))
            except TimeoutError:
                raise _Failed(f"a server did not respond within {TIMEOUT_S} s") from None
            except (RuntimeError, OSError) as error:
                raise _Failed(first_line(error)) from error
            if gone := _workers([each for each in receivers if each.has_left.is_set()]):
                raise _Failed(f"the worker {min(gone)} or its server has gone")

        async def gather(rounds: list[range]) -> list[Tensor]:
            buckets = await to_daemon_thread(partial(self._worker_group.gather_weights, rounds))
            if self._calls_nccl:
                for place, indices in enumerate(rounds):
                    sizes = [tensor_bytes(live.manifest.tensors[index]) for index in indices]
                    buckets[place] = aligned(buckets[place], sizes)
            return buckets

        rounds = plan_rounds(live.manifest, self._config.weights.bucket_bytes)
        sizes = [round_bytes(live.manifest, indices) for indices in rounds]
        first, *later = in_buckets(zip(rounds, sizes, strict=True), _spare_bytes(self._device))
        # The servers still sample, so all that there is room for is gathered now.
        buckets = await gather(first)
        await with_all(self._invite(live, receivers))
        assert self._group is not None
        for receiver in receivers:
            receiver.has_begun.set(True)
        while buckets:
            await with_all(to_daemon_thread(partial(self._group.send, buckets.pop(0))))
            if later and not buckets:
                buckets = await gather(later.pop(0))
        self._publisher.count_sent(live.version, sum(sizes))

    async def _invite(self, live: LiveWeights, receivers: list[_Receiver]) -> None:
        """Return once all servers are in one group, and have paused."""
        size = 1 + sum(each.request.receivers for each in receivers)
        known = {(each.request.group, size) for each in receivers}
        group = self._group
        if not (group and known == {(group.invitation.group, group.invitation.world_size)}):
            await self._close_group()
            host = min((each.host for each in receivers), key=lambda ip: is_loopback(f"{ip}:1"))
            group = self._group = (
                NcclGroup(size, self._device)
                if self._calls_nccl and self._device.type == "cuda"
                else BroadcastGroup(host, size, self._device)
            )
        rank = 1
        for receiver in receivers:
            reply = pb.OpenBroadcastResponse(
                invitation=group.invitation,
                manifest=live.manifest,
                bucket_bytes=self._config.weights.bucket_bytes,
            )
            reply.invitation.first_rank, rank = rank, rank + receiver.request.receivers
            receiver.replies.put_nowait(reply)
        await to_daemon_thread(group.connect)
        for receiver in receivers:
            await receiver.is_ready.wait()

    async def _close_group(self) -> None:
        group, self._group = self._group, None
        if group:
            # A communicator that never finished connecting has no kernel to end.
            with suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT_S):
                    await to_daemon_thread(group.close)


def _workers(receivers: list[_Receiver]) -> set[str]:
    return {receiver.request.worker for receiver in receivers}


def _spare_bytes(device: torch.device) -> int:
    """The room for gathered buckets. Between operations, a GPU has that of the activations."""
    if device.type != "cuda":
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2
