"""Gathers the published parameters from all ranks into the bytes of a weight version."""

import torch

from rollmesh.models.tensors import as_tensor, describe
from rollmesh.v1.weights_pb2 import Manifest
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import parts, tensor_digest
from rollmesh_trainer.backends.base import TrainBackend
from rollmesh_trainer.distributed.comm import Ranks
from rollmesh_trainer.distributed.gather import Gatherer


def published_layout(backend: TrainBackend, dtype: torch.dtype) -> Manifest:
    """The manifest of the weights that workers get, without digests."""
    sets = backend.parameter_sets
    return describe({name: sets.shapes[name] for name in sets.published}, dtype)


def write_published(
    backend: TrainBackend, ranks: Ranks, dtype: torch.dtype, buffer: WeightBuffer | None
) -> Manifest:
    """Fill rank 0's buffer, and return its manifest. The other ranks call it with None."""
    manifest = published_layout(backend, dtype)
    gatherer = Gatherer(ranks, backend.weight_shards())
    if buffer is None:
        for info in manifest.tensors:
            gatherer.gather(info.name, dtype, None)
    else:
        for info, data in parts(manifest, buffer):
            gatherer.gather(info.name, dtype, as_tensor(info, data))
            info.digest = tensor_digest(data)
    return manifest
