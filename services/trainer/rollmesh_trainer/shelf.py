"""The exported weights, and the WeightsService that serves them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from rollmesh.errors import NotFound, require_run
from rollmesh.rpc.retry import chunks
from rollmesh.rpc.server import Context
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.v1.generation_pb2 import WeightsId
from rollmesh.v1.weights_pb2_grpc import WeightsServiceServicer
from rollmesh.weights.manifest import fill_digests, manifest_digest, total_bytes
from rollmesh.weights.memory import SharedBlock
from rollmesh_trainer.backend import Backend


@dataclass(eq=False)
class _Place:
    block: SharedBlock
    manifest: pb.Manifest
    # None while the block is empty or being written.
    weights: WeightsId | None = None


class Shelf:
    """Two places, so that version v is still served while v + 1 is written."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        size = total_bytes(backend.manifest())
        self._places = [_Place(SharedBlock(size), backend.manifest()) for _ in range(2)]

    async def export(
        self, version: int, compute: Callable[[Callable[[], None]], Awaitable[None]]
    ) -> WeightsId:
        """Replace the older of the two with the backend's weights."""
        self._places.reverse()
        place = self._places[0]
        place.weights = None

        def write() -> None:
            self._backend.write_weights(place.block.data)
            fill_digests(place.manifest, place.block.data)

        await compute(write)
        place.weights = WeightsId(version=version, digest=manifest_digest(place.manifest))
        return place.weights

    def find(self, weights: WeightsId) -> _Place:
        for place in self._places:
            if place.weights is not None and place.weights == weights:
                return place
        raise NotFound(f"the trainer does not hold version {weights.version} with that digest")


class WeightsServicer(WeightsServiceServicer):
    def __init__(self, shelf: Shelf, run_id: str) -> None:
        self._shelf = shelf
        self._run_id = run_id

    async def GetManifest(
        self, request: pb.GetManifestRequest, context: Context
    ) -> pb.GetManifestResponse:
        require_run(request.run_id, self._run_id)
        place = self._shelf.find(request.weights)
        return pb.GetManifestResponse(manifest=place.manifest, shared_memory=place.block.handle)

    async def FetchWeights(
        self, request: pb.FetchWeightsRequest, context: Context
    ) -> AsyncIterator[pb.FetchWeightsResponse]:
        require_run(request.run_id, self._run_id)
        for chunk in chunks(self._shelf.find(request.weights).block.data):
            # Raises if the block has been given to a later version since the last chunk.
            self._shelf.find(request.weights)
            yield pb.FetchWeightsResponse(chunk=chunk)
