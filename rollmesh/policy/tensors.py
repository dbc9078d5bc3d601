"""Between a model's parameters and the bytes of a weight version."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rollmesh.policy.loading import DTYPES
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.manifest import manifest_digest, regions, tensor_digest


def describe(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> pb.Manifest:
    """A manifest that still lacks its digests."""
    dtype_name = str(dtype).removeprefix("torch.")
    return pb.Manifest(
        tensors=[
            pb.TensorInfo(name=name, dtype=dtype_name, shape=tensor.shape)
            for name, tensor in sorted(tensors.items())
        ]
    )


def digest_of(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> str:
    """The digest that these tensors would be published under."""
    manifest = describe(tensors, dtype)
    for info in manifest.tensors:
        flat = tensors[info.name].detach().to("cpu", dtype).reshape(-1)
        info.digest = tensor_digest(flat.view(torch.uint8).numpy().data)
    return manifest_digest(manifest)


def views(manifest: pb.Manifest, data: memoryview) -> dict[str, Tensor]:
    """Tensors that share the memory of `data`."""
    return {
        info.name: torch.frombuffer(data[region], dtype=DTYPES[info.dtype]).view(tuple(info.shape))
        for info, region in regions(manifest)
    }


@torch.no_grad()
def copy_all(source: Mapping[str, Tensor], into: Mapping[str, Tensor]) -> None:
    """Copy every tensor or, if a name or a shape differs, raise ValueError and copy none."""
    for name in sorted(source.keys() ^ into.keys()):
        raise ValueError(f"the tensor {name} is {'unknown' if name in source else 'missing'}")
    for name, tensor in into.items():
        if source[name].shape != tensor.shape:
            shapes = list(source[name].shape), list(tensor.shape)
            raise ValueError(f"the tensor {name} has the shape {shapes[0]}, not {shapes[1]}")
    for name, tensor in into.items():
        tensor.copy_(source[name])
