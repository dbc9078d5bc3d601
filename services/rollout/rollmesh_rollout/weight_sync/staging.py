"""A worker's staging buffer: a version is verified there, and relayed from there to others."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from prometheus_client import CollectorRegistry

from rollmesh.config.resolve import ResolvedWeights
from rollmesh.errors import FailedPrecondition, NotFound, require_run_id
from rollmesh.rpc.server import Context
from rollmesh.utils.aio import Observable, race
from rollmesh.v1 import generation_pb2, staleness_pb2
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.v1.weights_pb2_grpc import WeightsServiceServicer
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.delta import Delta
from rollmesh.weights.manifest import manifest_digest, total_bytes, verify
from rollmesh.weights.stream import SnapshotSender, WeightSnapshot
from rollmesh_rollout.engines.base import Engine

_WAIT_FOR_READERS_S = 30
_WAIT_FOR_VERSION_S = 300


class StagingBuffer:
    """The worker's copy of one version, in memory of its own or borrowed from the trainer."""

    def __init__(self, engine: Engine, settings: ResolvedWeights) -> None:
        self.settings = settings
        # None while the buffer is empty or being written.
        self.snapshot = Observable[WeightSnapshot | None](None)
        self.is_relay = False
        self.engine = engine
        self._buffer: WeightBuffer | None = None

    @property
    def digest(self) -> str:
        return self.snapshot.value.digest if self.snapshot.value else ""

    @property
    def base_digest(self) -> str:
        """The digest of the version that a delta can be applied to, if any."""
        is_own = self._buffer is not None and not self._buffer.is_borrowed
        return self.digest if is_own and self.settings.delta else ""

    async def begin(self, manifest: pb.Manifest) -> WeightBuffer:
        """Revoke the version, and return the buffer to write in. It still has the old bytes."""
        await self._retire()
        if self._buffer is None or self._buffer.size != total_bytes(manifest):
            self._buffer = await asyncio.to_thread(
                WeightBuffer, total_bytes(manifest), self.settings
            )
        return self._buffer

    async def borrow(self, buffer: WeightBuffer) -> None:
        """Revoke the version, and use the trainer's buffer for the next."""
        await self._retire()
        self._buffer = buffer

    async def release_borrowed(self) -> None:
        """Let the trainer reuse its buffer, unless other workers fetch from this one."""
        if self._buffer is not None and self._buffer.is_borrowed and not self.is_relay:
            await self._retire()

    async def _retire(self) -> None:
        if old := self.snapshot.value:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_READERS_S):
                    await old.readers.until(lambda n: not n)
            old.is_revoked = True
            self.snapshot.set(None)
        if self._buffer is not None and self._buffer.is_borrowed:
            self._buffer.unlock()
            self._buffer = None

    async def complete(self, manifest: pb.Manifest, delta: Delta | None = None) -> None:
        """Verify the buffer's bytes, and offer them as a version."""
        assert self._buffer is not None
        await asyncio.to_thread(verify, manifest, self._buffer)
        self.snapshot.set(WeightSnapshot(self._buffer, manifest, manifest_digest(manifest), delta))

    async def load_into_engine(self, weights: generation_pb2.WeightsId) -> None:
        snapshot = self.snapshot.value
        assert snapshot is not None and snapshot.digest == weights.digest
        await self.engine.load_weights(weights, snapshot.manifest, snapshot.buffer)


class RelayServicer(WeightsServiceServicer):
    """A worker's `WeightsService`, from which other workers fetch."""

    def __init__(
        self,
        staging: StagingBuffer,
        run: Observable[staleness_pb2.RunState],
        registry: CollectorRegistry,
    ) -> None:
        self._staging = staging
        self._run = run
        self._sender = SnapshotSender(registry)

    async def FetchWeights(
        self, request: pb.FetchWeightsRequest, context: Context
    ) -> AsyncIterator[pb.FetchWeightsResponse]:
        require_run_id(request.run_id, self._run.value.run_id)
        wanted, snapshot = request.weights, self._staging.snapshot
        self._staging.is_relay = True

        def is_replaced(run: staleness_pb2.RunState) -> bool:
            """By a later version, or by a replay of this one."""
            return run.weights.version >= wanted.version and run.weights != wanted

        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_VERSION_S):
                await race(
                    snapshot.until(lambda _: self._staging.digest == wanted.digest),
                    self._staging.engine.serving.until(lambda its: its.digest == wanted.digest),
                    self._run.until(is_replaced),
                )
        if snapshot.value is None or snapshot.value.digest != wanted.digest:
            raise NotFound(f"this worker does not hold version {wanted.version} with that digest")
        async with aclosing(self._sender.stream(snapshot.value, request)) as messages:
            async for message in messages:
                yield message

    async def GetManifest(
        self, request: pb.GetManifestRequest, context: Context
    ) -> pb.GetManifestResponse:
        raise _ask_the_trainer()

    def OpenBroadcast(
        self, request: pb.OpenBroadcastRequest, context: Context
    ) -> AsyncIterator[pb.OpenBroadcastResponse]:
        raise _ask_the_trainer()

    async def Broadcast(
        self, request: pb.BroadcastRequest, context: Context
    ) -> pb.BroadcastResponse:
        raise _ask_the_trainer()


def _ask_the_trainer() -> FailedPrecondition:
    return FailedPrecondition("a worker offers only FetchWeights; ask the trainer")
