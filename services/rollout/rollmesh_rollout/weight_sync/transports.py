"""The ways in which a version reaches a worker's engine."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import grpc

from rollmesh.errors import Unavailable
from rollmesh.limits import CHUNK_BYTES
from rollmesh.rpc.channels import Channel, weights_stub
from rollmesh.rpc.retry import BULK_TIMEOUT_S, describe
from rollmesh.v1 import generation_pb2, weights_pb2_grpc
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.delta import Delta, apply_span
from rollmesh.weights.manifest import CorruptWeights, total_bytes
from rollmesh_rollout.weight_sync.staging import StagingBuffer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Offer:
    """A version, as the trainer described it."""

    run_id: str
    weights: generation_pb2.WeightsId
    description: pb.GetManifestResponse


@dataclass(frozen=True)
class Delivery:
    way: str
    size: int


class Transport(Protocol):
    async def deliver(self, offer: Offer) -> Delivery | None:
        """Have the engine serve the version, or return None if this way cannot reach it."""


class AlreadyStaged:
    """For an engine that has been restarted."""

    def __init__(self, stage: StagingBuffer) -> None:
        self._stage = stage

    async def deliver(self, offer: Offer) -> Delivery | None:
        if self._stage.digest != offer.weights.digest:
            return None
        await self._stage.hand_to_engine(offer.weights)
        await self._stage.give_back()
        return Delivery("staged", 0)


class SharedMemoryTransport:
    def __init__(self, stage: StagingBuffer) -> None:
        self._stage = stage

    async def deliver(self, offer: Offer) -> Delivery | None:
        manifest, handle = offer.description.manifest, offer.description.shared_memory
        try:
            buffer = WeightBuffer(total_bytes(manifest), self._stage.settings, borrowing=handle)
        except BlockingIOError:
            raise Unavailable("the trainer is writing a later version in its place") from None
        except OSError as error:
            log.debug("the trainer's memory is out of reach: %s", error)
            return None
        await self._stage.borrow(buffer)
        await self._stage.complete(manifest)
        await self._stage.hand_to_engine(offer.weights)
        await self._stage.give_back()
        return Delivery("shared_memory", buffer.size)


class GrpcTransport:
    """From the worker that the trainer names, or else from the trainer."""

    def __init__(
        self,
        stage: StagingBuffer,
        trainer: weights_pb2_grpc.WeightsServiceAsyncStub,
        connect: Callable[[str], Channel],
        is_newest: Callable[[generation_pb2.WeightsId], bool],
    ) -> None:
        self._stage = stage
        self._trainer = trainer
        self._connect = connect
        self._is_newest = is_newest

    async def deliver(self, offer: Offer) -> Delivery | None:
        delivery = None
        if source := offer.description.source:
            try:
                async with self._connect(source) as channel:
                    delivery = await self._fetch(weights_stub(channel), offer)
            except (grpc.aio.AioRpcError, CorruptWeights) as error:
                cause = describe(error) if isinstance(error, grpc.aio.AioRpcError) else error
                if not self._is_newest(offer.weights):
                    kind = CorruptWeights if isinstance(error, CorruptWeights) else Unavailable
                    raise kind(f"a later version has come: {cause}") from error
                log.warning("the worker %s did not relay the weights: %s", source, cause)
        delivery = delivery or await self._fetch(self._trainer, offer)
        await self._stage.hand_to_engine(offer.weights)
        return delivery

    async def _fetch(
        self, holder: weights_pb2_grpc.WeightsServiceAsyncStub, offer: Offer
    ) -> Delivery:
        manifest, settings = offer.description.manifest, self._stage.settings
        base = self._stage.base_digest
        request = pb.FetchWeightsRequest(
            run_id=offer.run_id, weights=offer.weights, base_digest=base
        )
        replies = holder.FetchWeights(request, timeout=BULK_TIMEOUT_S)
        buffer, delta, size = None, None, 0
        try:
            async for piece in replies:
                # Only now, so that a call which fails at once leaves the base for the next.
                if buffer is None:
                    buffer = await self._stage.begin(manifest)
                    spans = iter(buffer.spans(CHUNK_BYTES))
                    delta = Delta(base, settings) if piece.is_of_delta else None
                if (span := next(spans, None)) is None:
                    raise CorruptWeights("the stream is longer than its manifest")
                await asyncio.to_thread(_apply, piece, buffer, span, delta)
                size += piece.ByteSize()
        finally:
            replies.cancel()
        if buffer is None:
            raise CorruptWeights("the stream is empty")
        await self._stage.complete(manifest, delta)
        return Delivery("grpc" if delta is None else "grpc_delta", size)


def _apply(
    piece: pb.FetchWeightsResponse, buffer: WeightBuffer, span: slice, kept: Delta | None
) -> None:
    with buffer.part(span) as data:
        apply_span(piece, data)
    if kept is not None:
        kept.append(piece)
