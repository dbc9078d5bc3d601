"""The lossless delta between two versions. weights.proto gives its format."""

import os
import secrets
import weakref

import numpy as np
import zstandard
from numpy.typing import NDArray

from rollmesh.config.resolve import ResolvedWeights
from rollmesh.limits import CHUNK_BYTES
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.buffer import WeightBuffer, scratch_file
from rollmesh.weights.manifest import CorruptWeights

_WORD, _GAP = np.dtype("<u2"), np.dtype("<u4")
_ENTRY_BYTES = _GAP.itemsize + _WORD.itemsize
# Past this share of changed words, as in float32, a delta saves too little to repay its work.
_MOST_CHANGED = 0.3
_SPANS_TO_SAMPLE = 32


def encode_span(new: memoryview, old: memoryview) -> pb.FetchWeightsResponse:
    """A delta or, where that would not be smaller, the bytes themselves."""
    after, before = np.frombuffer(new, _WORD), np.frombuffer(old, _WORD)
    places = np.flatnonzero(after != before)
    if len(places) <= _MOST_CHANGED * len(after):
        gaps = np.diff(places, prepend=-1).astype(_GAP) - 1
        planes = _to_planes(gaps) + _to_planes(after[places] ^ before[places])
        if len(delta := zstandard.compress(planes, 1)) < len(new):
            return pb.FetchWeightsResponse(delta=delta)
    return pb.FetchWeightsResponse(chunk=bytes(new))


def apply_span(message: pb.FetchWeightsResponse, span: memoryview) -> None:
    """Turn a span of the base into that of the new version."""
    if not message.delta:
        if len(chunk := message.chunk) != len(span):
            raise CorruptWeights("a chunk is not as long as its span")
        span[:] = chunk
        return
    words = np.frombuffer(span, _WORD)
    try:
        size = zstandard.frame_content_size(message.delta)
        if not 0 <= size <= len(words) * _ENTRY_BYTES or size % _ENTRY_BYTES:
            raise CorruptWeights("a delta is not the size of any change to its span")
        planes = zstandard.decompress(message.delta)
    except zstandard.ZstdError as error:
        raise CorruptWeights(f"a delta does not decompress: {error}") from None
    split = size // _ENTRY_BYTES * _GAP.itemsize
    places = np.cumsum(_from_planes(planes[:split], _GAP).astype(np.int64) + 1) - 1
    if len(places) and places[-1] >= len(words):
        raise CorruptWeights("a delta reaches past its span")
    words[places] ^= _from_planes(planes[split:], _WORD)


class Delta:
    """A whole stream of spans, kept in a scratch file so that it can be sent many times."""

    def __init__(self, base_digest: str, settings: ResolvedWeights) -> None:
        self.base_digest = base_digest
        self._file = scratch_file(settings, f"rollmesh-delta-{secrets.token_hex(16)}")
        weakref.finalize(self, os.close, self._file)
        self._offsets = [0]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, message: pb.FetchWeightsResponse) -> None:
        data = message.SerializeToString()
        if os.pwrite(self._file, data, self._offsets[-1]) != len(data):
            raise OSError("the disk of weights.scratch_dir is full")
        self._offsets.append(self._offsets[-1] + len(data))

    def read(self, index: int) -> pb.FetchWeightsResponse:
        start, end = self._offsets[index : index + 2]
        return pb.FetchWeightsResponse.FromString(os.pread(self._file, end - start, start))


def make_delta(
    new: WeightBuffer, old: WeightBuffer, base_digest: str, settings: ResolvedWeights
) -> Delta | None:
    """The delta from `old` to `new`, or None when a sample shows that too much has changed."""
    spans = new.spans(CHUNK_BYTES)
    changed = []
    for span in spans[:: max(1, len(spans) // _SPANS_TO_SAMPLE)]:
        with new.part(span) as after, old.part(span) as before:
            changed.append((np.frombuffer(after, _WORD) != np.frombuffer(before, _WORD)).mean())
    if np.mean(changed) > _MOST_CHANGED:
        return None
    delta = Delta(base_digest, settings)
    for span in spans:
        with new.part(span) as after, old.part(span) as before:
            message = encode_span(after, before)
        message.is_of_delta = True
        delta.append(message)
    return delta


def _to_planes(numbers: NDArray[np.unsignedinteger]) -> bytes:
    """All first bytes, then all second ones: the high ones are nearly all 0."""
    return numbers.view(np.uint8).reshape(-1, numbers.itemsize).T.tobytes()


def _from_planes(planes: bytes, kind: np.dtype[np.unsignedinteger]) -> NDArray[np.unsignedinteger]:
    columns = np.frombuffer(planes, np.uint8).reshape(kind.itemsize, len(planes) // kind.itemsize)
    return np.frombuffer(columns.T.tobytes(), kind)
