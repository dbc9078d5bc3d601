"""Holds the newest weight versions for the workers to fetch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rollmesh.config.resolve import ResolvedWeights
from rollmesh.errors import NotFound, RunError
from rollmesh.limits import MAX_WORKERS
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.v1.generation_pb2 import WeightsId
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.delta import make_delta
from rollmesh.weights.manifest import manifest_digest, total_bytes
from rollmesh.weights.stream import WeightSnapshot
from rollmesh_trainer.distributed.worker_group import WorkerGroup

log = logging.getLogger(__name__)

# The workers that fetch from the trainer, and from each worker.
_FAN_OUT = 2


@dataclass(eq=False)
class PublishedWeights(WeightSnapshot):
    """A snapshot of one version, and the tree of workers that relay it."""

    # The workers that relay this version, each with its place in the tree.
    relays: dict[str, int] = field(default_factory=dict)
    making_delta: asyncio.Task[None] | None = None

    def source_for(self, worker: str) -> str:
        """Whom a worker fetches from. They form a tree as they ask, and empty means the trainer."""
        if worker not in self.relays and len(self.relays) >= MAX_WORKERS:
            return ""
        parent = self.relays.setdefault(worker, len(self.relays)) // _FAN_OUT - 1
        return list(self.relays)[parent] if parent >= 0 else ""


class WeightPublisher:
    """Takes snapshots of the weights, and keeps them while workers may need them.

    One buffer does while every worker borrows it for a moment. Once one needs it for longer there
    are two, so that version v is still served while v + 1 is written.
    """

    def __init__(self, worker_group: WorkerGroup, settings: ResolvedWeights) -> None:
        self._worker_group = worker_group
        self._settings = settings
        self.adapter = worker_group.backend.adapter
        self.layout = worker_group.manifest()
        count = 1 if settings.transport == "auto" else 2
        self.buffers = [WeightBuffer(total_bytes(self.layout), settings) for _ in range(count)]
        self.is_streamed = False
        self._snapshots: list[PublishedWeights] = []

    async def take_snapshot(
        self, version: int, compute: Callable[[Callable[[], pb.Manifest]], Awaitable[pb.Manifest]]
    ) -> WeightsId:
        """Replace the oldest snapshot with the ranks' present weights."""
        if len(self.buffers) == 1 and (self.is_streamed or not self.buffers[0].try_to_lock()):
            self.buffers.append(
                await asyncio.to_thread(WeightBuffer, self.buffers[0].size, self._settings)
            )
        self.buffers.reverse()
        if len(self._snapshots) == len(self.buffers):
            self._snapshots.pop().is_revoked = True
        manifest = await compute(self._write)
        self._snapshots.insert(
            0, PublishedWeights(self.buffers[0], manifest, manifest_digest(manifest))
        )
        return WeightsId(version=version, digest=self._snapshots[0].digest)

    def _write(self) -> pb.Manifest:
        while not self.buffers[0].try_to_lock():
            # A worker that lags still reads it. The kernel frees it once that one has moved on.
            self.buffers[0] = WeightBuffer(self.buffers[0].size, self._settings)
        try:
            return self._worker_group.write_weights(self.buffers[0])
        finally:
            self.buffers[0].unlock()

    def find(self, weights: WeightsId) -> PublishedWeights:
        if snapshot := self.with_digest(weights.digest):
            return snapshot
        raise NotFound(f"the trainer does not hold version {weights.version} with that digest")

    def with_digest(self, digest: str) -> PublishedWeights | None:
        return next((each for each in self._snapshots if each.digest == digest), None)

    async def prepare_delta(self, snapshot: PublishedWeights, base_digest: str) -> None:
        """Make the delta from a base, once. Workers on this host never ask for one."""
        base = self.with_digest(base_digest)

        async def make(base: PublishedWeights) -> None:
            pair = snapshot.buffer, base.buffer
            try:
                delta = await asyncio.to_thread(make_delta, *pair, base_digest, self._settings)
            except (OSError, RunError) as error:
                log.warning(
                    "workers get the whole version, for want of room for a delta: %s", error
                )
                return
            if not (snapshot.is_revoked or base.is_revoked):
                snapshot.delta = delta

        if base and self._settings.delta:
            snapshot.making_delta = snapshot.making_delta or asyncio.create_task(make(base))
            await asyncio.shield(snapshot.making_delta)
