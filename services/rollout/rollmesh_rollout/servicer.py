"""RolloutService."""

from collections.abc import AsyncIterator

from rollmesh.rpc.server import Context
from rollmesh.v1 import generation_pb2 as pb
from rollmesh.v1.rollout_pb2_grpc import RolloutServiceServicer
from rollmesh_rollout.worker import Worker


class RolloutServicer(RolloutServiceServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        (last,) = [event async for event in self._worker.generate(request, stream_tokens=False)]
        return last.result

    def GenerateStream(
        self, request: pb.GenerateRequest, context: Context
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        return self._worker.generate(request, stream_tokens=True)
