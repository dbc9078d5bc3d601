"""Who broadcasts a version into a server: this worker from its staging buffer, or the trainer."""

from __future__ import annotations

import asyncio
from typing import Protocol
from urllib.parse import urlsplit

import grpc
import torch

from rollmesh.errors import Unavailable, first_line
from rollmesh.models.state_dict import StateDictAdapter
from rollmesh.rpc.addresses import local_ip_towards
from rollmesh.rpc.retry import BULK_TIMEOUT_S
from rollmesh.utils.aio import to_daemon_thread
from rollmesh.v1 import generation_pb2, weights_pb2_grpc
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.broadcast import Broadcaster
from rollmesh.weights.buffer import WeightBuffer
from rollmesh_rollout.engines.server.errors import ServerFailed


class BroadcastSender(Protocol):
    """Rank 0 of a torch.distributed group whose other ranks are the server's."""

    async def invite(self, server_url: str, receivers: int) -> pb.BroadcastInvitation:
        """Open a new group, in place of any earlier one."""

    async def connect(self) -> None:
        """Return once the receivers have joined."""

    @property
    def is_connected(self) -> bool: ...

    async def send(
        self, weights: generation_pb2.WeightsId, manifest: pb.Manifest, indices: range
    ) -> bool:
        """Send these tensors. False if a later version has replaced them meanwhile."""


class BroadcastReceiver(Protocol):
    """An engine that can take a version straight from a sender."""

    async def receive_weights(
        self, weights: generation_pb2.WeightsId, manifest: pb.Manifest, sender: BroadcastSender
    ) -> None:
        """Like `Engine.load_weights`. Raises `Unavailable` if it is left serving nothing."""


class WorkerSender:
    """Sends from `buffer`, over gloo: unlike NCCL it needs no GPU of its own, and can fill one."""

    def __init__(self, adapter: StateDictAdapter) -> None:
        self.buffer: WeightBuffer | None = None
        self.is_connected = False
        self._adapter = adapter
        self._group: Broadcaster

    async def invite(self, server_url: str, receivers: int) -> pb.BroadcastInvitation:
        host = await asyncio.to_thread(local_ip_towards, f"{urlsplit(server_url).hostname}:1")
        self._group = Broadcaster(host, receivers, torch.device("cpu"), self._adapter)
        return self._group.invitation

    async def connect(self) -> None:
        try:
            await to_daemon_thread(self._group.connect)
        except RuntimeError as error:
            raise ServerFailed(f"it did not join the broadcast: {first_line(error)}") from error
        self.is_connected = True

    async def send(
        self, weights: generation_pb2.WeightsId, manifest: pb.Manifest, indices: range
    ) -> bool:
        group, buffer = self._group, self.buffer
        assert buffer is not None
        try:
            await to_daemon_thread(lambda: group.send(manifest, buffer, indices))
        except RuntimeError as error:
            raise ServerFailed(f"the broadcast failed: {first_line(error)}") from error
        return True


class TrainerSender:
    """Has the trainer send, so that the worker never sees the bytes."""

    def __init__(
        self, trainer: weights_pb2_grpc.WeightsServiceAsyncStub, run_id: str, worker: str
    ) -> None:
        self._trainer = trainer
        self._run_id = run_id
        self._worker = worker
        self._group = ""
        self._call: (
            grpc.aio.UnaryStreamCall[pb.OpenBroadcastRequest, pb.OpenBroadcastResponse] | None
        )
        self._call = None

    @property
    def is_connected(self) -> bool:
        """The call ends with the trainer, and so does the group."""
        return self._call is not None and not self._call.done()

    async def invite(self, server_url: str, receivers: int) -> pb.BroadcastInvitation:
        if self._call:
            self._call.cancel()
        self._call = self._trainer.OpenBroadcast(
            pb.OpenBroadcastRequest(run_id=self._run_id, receivers=receivers, worker=self._worker)
        )
        invitation = (await self._next_reply()).invitation
        self._group = invitation.group
        return invitation

    async def connect(self) -> None:
        await self._next_reply()

    async def send(
        self, weights: generation_pb2.WeightsId, manifest: pb.Manifest, indices: range
    ) -> bool:
        request = pb.BroadcastRequest(
            run_id=self._run_id,
            group=self._group,
            weights=weights,
            start=indices.start,
            end=indices.stop,
        )
        try:
            await self._trainer.Broadcast(request, timeout=BULK_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                return False
            raise ServerFailed(f"the trainer's broadcast failed: {error.details()}") from error
        return True

    async def _next_reply(self) -> pb.OpenBroadcastResponse:
        assert self._call is not None
        if not isinstance(reply := await self._call.read(), pb.OpenBroadcastResponse):
            raise Unavailable("the trainer closed the broadcast")
        return reply
