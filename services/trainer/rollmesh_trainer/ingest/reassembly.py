"""Puts a stream of chunks together, within a bound on all the bytes that are being handled."""

import io
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from rollmesh import limits
from rollmesh.errors import InvalidArgument, require_run_id
from rollmesh.rpc.quotas import Quota
from rollmesh.v1 import trainer_pb2 as pb

UNIT_BYTES = limits.MIB // 4


class ChunkReassembler:
    """Reassembles the streams of Submit calls, which share one quota of bytes."""

    def __init__(self, run_id: str, what: str) -> None:
        self._run_id = run_id
        self._bytes = Quota(
            limits.MAX_INGEST_BYTES, f"bytes of {what} that the trainer is receiving"
        )

    @asynccontextmanager
    async def receive(
        self, requests: AsyncIterator[pb.SubmitRequest]
    ) -> AsyncIterator[tuple[pb.SubmitRequest, bytes]]:
        """The first message and all the bytes, which take from the quota until the block ends."""
        first, data, counted = None, io.BytesIO(), 0
        with ExitStack() as held:
            async for request in requests:
                if first is None:
                    first = request
                    require_run_id(first.run_id, self._run_id)
                size = data.write(request.chunk)
                if size > limits.MAX_CHUNK_BYTES or data.tell() > limits.MAX_GROUP_BYTES:
                    raise InvalidArgument("a chunk has at most 2 MiB, and a stream at most 1 GiB")
                # In whole units, so that a stream of tiny chunks does not pile up holds.
                while counted < data.tell():
                    held.enter_context(self._bytes.hold(UNIT_BYTES))
                    counted += UNIT_BYTES
            if first is None:
                raise InvalidArgument("the stream is empty")
            # Unlike a join of the chunks, this makes no second copy.
            yield first, data.getvalue()
