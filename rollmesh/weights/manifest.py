"""How a version's tensors lie in one block of bytes, and their digests."""

import math
from collections.abc import Iterator

import xxhash

from rollmesh.v1 import weights_pb2 as pb

ITEM_BYTES = {"float32": 4, "bfloat16": 2}
_ALIGNMENT = 64


class CorruptWeights(Exception):
    """What arrived is not the version that was asked for."""


def regions(manifest: pb.Manifest) -> Iterator[tuple[pb.TensorInfo, slice]]:
    start = 0
    for tensor in manifest.tensors:
        size = math.prod(tensor.shape) * ITEM_BYTES[tensor.dtype]
        yield tensor, slice(start, start + size)
        start += size + -size % _ALIGNMENT


def total_bytes(manifest: pb.Manifest) -> int:
    end: int = max(region.stop for _, region in regions(manifest))
    return end + -end % _ALIGNMENT


def tensor_digest(data: memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def fill_digests(manifest: pb.Manifest, data: memoryview) -> None:
    for tensor, region in regions(manifest):
        tensor.digest = tensor_digest(data[region])


def manifest_digest(manifest: pb.Manifest) -> str:
    lines = (f"{t.name} {t.dtype} {list(t.shape)} {t.digest}\n" for t in manifest.tensors)
    return xxhash.xxh3_128_hexdigest("".join(lines).encode())


def verify(manifest: pb.Manifest, data: memoryview) -> None:
    for tensor, region in regions(manifest):
        if tensor_digest(data[region]) != tensor.digest:
            raise CorruptWeights(f"the bytes of {tensor.name} do not match their digest")
