"""A version that a service holds, and the stream by which another fetches it."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter

from rollmesh.errors import NotFound
from rollmesh.limits import CHUNK_BYTES
from rollmesh.telemetry.logs import fields
from rollmesh.utils.aio import Observable
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.delta import Delta

log = logging.getLogger(__name__)


@dataclass(eq=False)
class WeightSnapshot:
    """One version in a buffer. It is revoked before the buffer is written again."""

    buffer: WeightBuffer
    manifest: pb.Manifest
    digest: str
    # From the version before, if that is known.
    delta: Delta | None = None
    is_revoked: bool = False
    readers: Observable[int] = field(default_factory=lambda: Observable(0))

    def require_whole(self) -> None:
        """Raise `NotFound` if the snapshot has been revoked."""
        if self.is_revoked:
            raise NotFound("a later version has replaced those weights")


class SnapshotSender:
    """Streams snapshots for `FetchWeights`, and counts the bytes."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.sent_bytes = Counter(
            "rollmesh_weight_sent_bytes", "Bytes of weights sent to workers", registry=registry
        )

    async def stream(
        self, snapshot: WeightSnapshot, request: pb.FetchWeightsRequest
    ) -> AsyncGenerator[pb.FetchWeightsResponse, None]:
        """The delta if the caller has its base, and otherwise the whole version."""
        delta, size = snapshot.delta, 0
        if delta is not None and delta.base_digest == request.base_digest:
            messages = _delta_messages(delta)
        else:
            messages = _full_messages(snapshot)
        try:
            async with aclosing(messages):
                async for message in messages:
                    size += message.ByteSize()
                    self.sent_bytes.inc(message.ByteSize())
                    yield message
        finally:
            log_sent(request.weights.version, size)


def log_sent(version: int, size: int) -> None:
    log.info("sent weights", extra=fields(version=version, bytes=size))


async def _delta_messages(delta: Delta) -> AsyncGenerator[pb.FetchWeightsResponse, None]:
    for index in range(len(delta)):
        yield await asyncio.to_thread(delta.read, index)


async def _full_messages(snapshot: WeightSnapshot) -> AsyncGenerator[pb.FetchWeightsResponse, None]:
    def read(span: slice) -> pb.FetchWeightsResponse:
        with snapshot.buffer.part(span) as data:
            return pb.FetchWeightsResponse(chunk=bytes(data))

    snapshot.readers.set(snapshot.readers.value + 1)
    try:
        for span in snapshot.buffer.spans(CHUNK_BYTES):
            message = await asyncio.to_thread(read, span)
            snapshot.require_whole()
            yield message
    finally:
        snapshot.readers.set(snapshot.readers.value - 1)
