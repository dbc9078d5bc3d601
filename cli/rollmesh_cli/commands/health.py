"""`rollmesh health`: a probe for containers. It runs often, so it imports little."""

from typing import Annotated, Any

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollmesh.errors import InputError, RunError
from rollmesh.rpc.addresses import is_address

_TIMEOUT_S = 5


def health_command(address: Annotated[str, typer.Argument(metavar="HOST:PORT")]) -> None:
    require_serving(address)
    print("SERVING")


def require_serving(address: str) -> None:
    """Raise unless the gRPC health check at that address says SERVING."""
    if not is_address(address):
        raise InputError(f"the address must be HOST:PORT; got {address!r}")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            raise RunError(f"{address} does not answer: {error.details()}") from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise RunError(f"{address} is not serving")
