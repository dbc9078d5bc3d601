"""The trainer's WeightsService."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

import torch
from prometheus_client import CollectorRegistry

from rollmesh.config.resolve import ResolvedWeights
from rollmesh.errors import (
    Aborted,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Unavailable,
    first_line,
    require_run_id,
)
from rollmesh.rpc.addresses import is_address, local_ip_towards
from rollmesh.rpc.server import Context
from rollmesh.utils.aio import to_daemon_thread
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.v1.weights_pb2_grpc import WeightsServiceServicer
from rollmesh.weights.broadcast import Broadcaster
from rollmesh.weights.stream import SnapshotSender, log_sent
from rollmesh_trainer.weight_sync.publisher import WeightPublisher

_MAX_RECEIVERS = 1024


class WeightsServicer(WeightsServiceServicer):
    """Serves the publisher's snapshots: as a manifest, a stream or a broadcast."""

    def __init__(
        self,
        publisher: WeightPublisher,
        run_id: str,
        settings: ResolvedWeights,
        registry: CollectorRegistry,
        *,
        device: torch.device,
        model_source: str = "",
    ) -> None:
        self._publisher = publisher
        self._run_id = run_id
        self._settings = settings
        self._sender = SnapshotSender(registry)
        self._device = device
        self._model_source = model_source
        self._sending = asyncio.Lock()
        self._groups: dict[str, Broadcaster] = {}

    async def GetManifest(
        self, request: pb.GetManifestRequest, context: Context
    ) -> pb.GetManifestResponse:
        require_run_id(request.run_id, self._run_id)
        snapshot = self._publisher.find(request.weights)
        return pb.GetManifestResponse(
            manifest=snapshot.manifest,
            shared_memory=snapshot.buffer.handle,
            source=snapshot.source_for(request.relay) if is_address(request.relay) else "",
            model_source=self._model_source,
        )

    async def FetchWeights(
        self, request: pb.FetchWeightsRequest, context: Context
    ) -> AsyncIterator[pb.FetchWeightsResponse]:
        require_run_id(request.run_id, self._run_id)
        snapshot = self._publisher.find(request.weights)
        self._publisher.is_streamed = True
        await self._publisher.prepare_delta(snapshot, request.base_digest)
        async with aclosing(self._sender.stream(snapshot, request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def OpenBroadcast(
        self, request: pb.OpenBroadcastRequest, context: Context
    ) -> AsyncIterator[pb.OpenBroadcastResponse]:
        require_run_id(request.run_id, self._run_id)
        # It opens ports that have no credentials, so only the operator may ask for that.
        if self._settings.transport != "broadcast":
            raise FailedPrecondition('the trainer\'s weights.transport is not "broadcast"')
        if not (1 <= request.receivers <= _MAX_RECEIVERS and is_address(request.worker)):
            raise InvalidArgument(f"receivers is 1 to {_MAX_RECEIVERS}, and worker is host:port")
        try:
            host = await asyncio.to_thread(local_ip_towards, request.worker)
        except (OSError, UnicodeError) as error:
            raise Unavailable(f"there is no route to the worker: {first_line(error)}") from error
        group = Broadcaster(host, request.receivers, self._device, self._publisher.adapter)
        yield pb.OpenBroadcastResponse(invitation=group.invitation)
        try:
            await to_daemon_thread(group.connect)
        except RuntimeError as error:
            raise Unavailable(f"the engine did not join: {first_line(error)}") from error
        self._groups[group.invitation.group] = group
        try:
            yield pb.OpenBroadcastResponse()
            await asyncio.Event().wait()
        finally:
            del self._groups[group.invitation.group]
            group.close()

    async def Broadcast(
        self, request: pb.BroadcastRequest, context: Context
    ) -> pb.BroadcastResponse:
        require_run_id(request.run_id, self._run_id)
        layout = self._publisher.layout
        if not 0 <= request.start < request.end <= len(layout.tensors):
            raise InvalidArgument(f"start and end must lie within {len(layout.tensors)} tensors")
        if (group := self._groups.get(request.group)) is None:
            raise NotFound("that group is not open")
        # The engine is waiting already, so it gets bytes even if the version has gone.
        snapshot = self._publisher.with_digest(request.weights.digest)
        buffer = snapshot.buffer if snapshot else self._publisher.buffers[0]
        indices = range(request.start, request.end)
        try:
            # NCCL can deadlock when several communicators use one GPU at once.
            async with self._sending:
                size = await to_daemon_thread(lambda: group.send(layout, buffer, indices))
        except RuntimeError as error:
            raise Unavailable(f"the broadcast failed: {first_line(error)}") from error
        self._sender.sent_bytes.inc(size)
        log_sent(request.weights.version, size)
        if snapshot is None or snapshot.is_revoked:
            raise Aborted(f"a later version has replaced version {request.weights.version}")
        return pb.BroadcastResponse()
