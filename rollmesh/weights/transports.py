"""The ways in which a version's bytes reach a worker."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass
from typing import Protocol

from rollmesh.rpc.retry import BULK_TIMEOUT_S
from rollmesh.v1 import generation_pb2, weights_pb2, weights_pb2_grpc
from rollmesh.weights.manifest import CorruptWeights
from rollmesh.weights.memory import read_block

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Offer:
    """A version, as its holder described it."""

    run_id: str
    weights: generation_pb2.WeightsId
    description: weights_pb2.GetManifestResponse


class Transport(Protocol):
    name: str

    async def fetch(self, offer: Offer, into: memoryview) -> bool:
        """Fill `into`, or return False if this way cannot reach the holder. The caller verifies."""


class SharedMemoryTransport:
    name = "shared_memory"

    async def fetch(self, offer: Offer, into: memoryview) -> bool:
        if not offer.description.HasField("shared_memory"):
            return False
        try:
            await asyncio.to_thread(read_block, offer.description.shared_memory, into)
        except OSError as error:
            log.debug("the holder's memory is out of reach: %s", error)
            return False
        return True


class GrpcTransport:
    name = "grpc"

    def __init__(self, holder: weights_pb2_grpc.WeightsServiceAsyncStub) -> None:
        self._holder = holder

    async def fetch(self, offer: Offer, into: memoryview) -> bool:
        request = weights_pb2.FetchWeightsRequest(run_id=offer.run_id, weights=offer.weights)
        replies = self._holder.FetchWeights(request, timeout=BULK_TIMEOUT_S)
        filled = 0
        try:
            async for reply in replies:
                chunk = reply.chunk
                if filled + len(chunk) > len(into):
                    raise CorruptWeights("the stream is longer than its manifest")
                into[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
        finally:
            replies.cancel()
        return True
