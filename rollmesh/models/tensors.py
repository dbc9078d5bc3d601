"""Between a model's parameters and the bytes of a weight version."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rollmesh.models.loading import DTYPES
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.manifest import manifest_digest, tensor_digest


def describe(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype) -> pb.Manifest:
    """A manifest that still lacks its digests."""
    dtype_name = str(dtype).removeprefix("torch.")
    return pb.Manifest(
        tensors=[
            pb.TensorInfo(name=name, dtype=dtype_name, shape=shape)
            for name, shape in sorted(shapes.items())
        ]
    )


def digest_of(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> str:
    """The digest that these tensors would be published under."""
    manifest = describe(shapes_of(tensors), dtype)
    for info in manifest.tensors:
        flat = tensors[info.name].detach().to("cpu", dtype).reshape(-1)
        info.digest = tensor_digest(flat.view(torch.uint8).numpy().data)
    return manifest_digest(manifest)


def shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def as_tensor(info: pb.TensorInfo, data: memoryview) -> Tensor:
    """The tensor that `info` describes, in the memory of `data`."""
    return torch.frombuffer(data, dtype=DTYPES[info.dtype]).view(tuple(info.shape))
