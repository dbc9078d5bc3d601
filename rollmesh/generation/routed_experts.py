"""The experts that a mixture-of-experts model chose: a row for each token that it was fed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollmesh.errors import InvalidArgument
from rollmesh.generation.sampling_mask import WIRE_TYPE
from rollmesh.v1 import generation_pb2 as pb

# Of shape (tokens, routed layers, experts per token).
Experts = NDArray[np.int32]

# Rows are checked a block at a time, since the check sorts a copy of them.
_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class RoutingShape:
    """Which layers of a model route, among how many experts, and to how many."""

    # The indices of the model's layers that have a router.
    layers: tuple[int, ...]
    experts: int
    experts_per_token: int

    def size_in_bytes(self, tokens: int) -> int:
        return tokens * len(self.layers) * self.experts_per_token * WIRE_TYPE.itemsize

    def check(self, rows: Experts, count: int) -> None:
        """Raise `InvalidArgument` unless these are `count` rows that the model could choose."""
        wanted = (count, len(self.layers), self.experts_per_token)
        if rows.shape != wanted:
            raise InvalidArgument(
                f"routed_experts has the shape {rows.shape}, but (tokens - 1, layers, "
                f"experts_per_token) is {wanted}"
            )
        for start in range(0, count, _BLOCK_ROWS):
            block = np.sort(rows[start : start + _BLOCK_ROWS])
            if block.min() < 0 or block.max() >= self.experts:
                raise InvalidArgument(
                    f"routed_experts has an id outside the model's 0 to {self.experts - 1}"
                )
            if (np.diff(block) == 0).any():
                raise InvalidArgument("routed_experts has an expert twice for one token and layer")


class ExpertRows:
    """The routed experts of one sample so far."""

    def __init__(self) -> None:
        self._ids = bytearray()
        self._count = self._layers = self._width = 0

    def __len__(self) -> int:
        return self._count

    def extend(self, rows: Experts | None) -> None:
        if rows is not None:
            count, self._layers, self._width = rows.shape
            self._count += count
            self._ids += rows.astype(WIRE_TYPE, copy=False).tobytes()

    def to_proto(self) -> pb.RoutedExperts:
        return pb.RoutedExperts(
            ids=bytes(self._ids), layers=self._layers, experts_per_token=self._width
        )


def experts_from_proto(message: pb.RoutedExperts) -> Experts:
    """A view of the message's ids, of shape (tokens, layers, experts per token)."""
    ids, layers, width = message.ids, message.layers, message.experts_per_token
    if not ids or min(layers, width) < 1 or len(ids) % (layers * width * WIRE_TYPE.itemsize):
        raise InvalidArgument("routed_experts needs whole rows of layers x experts_per_token int32")
    return np.frombuffer(ids, WIRE_TYPE).reshape(-1, layers, width)
