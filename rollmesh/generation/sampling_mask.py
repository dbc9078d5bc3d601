"""The sampling mask of a sample: the support (the kept top-k/top-p set) of each token."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollmesh.errors import InvalidArgument
from rollmesh.v1 import generation_pb2 as pb

Ids = NDArray[np.int32]
WIRE_TYPE = np.dtype("<i4")


@dataclass(frozen=True)
class Supports:
    """Two flat arrays: token i could have been any of `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Ids
    offsets: Ids

    @classmethod
    def from_proto(cls, message: pb.Supports) -> Self:
        """Check the message, and view its arrays without a copy."""
        ids, offsets = message.ids, message.offsets
        if len(ids) % WIRE_TYPE.itemsize or len(offsets) % WIRE_TYPE.itemsize or not offsets:
            raise InvalidArgument("supports are not two arrays of int32")
        supports = cls(np.frombuffer(ids, WIRE_TYPE), np.frombuffer(offsets, WIRE_TYPE))
        ends = supports.offsets[[0, -1]].tolist()
        if ends != [0, len(supports.ids)] or (supports.sizes < 0).any():
            raise InvalidArgument("supports.offsets must rise from 0 to the number of ids")
        return supports

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.offsets[1:].astype(np.int64) - self.offsets[:-1]
