"""The gRPC server that every service runs in."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry

from rollmesh.errors import InputError
from rollmesh.limits import KEEPALIVE_MS, MAX_REQUEST_BYTES
from rollmesh.rpc.addresses import split_address
from rollmesh.rpc.channels import FIXED_WINDOW, Channel
from rollmesh.rpc.credentials import Credentials, server_tls
from rollmesh.rpc.interceptor import Interceptor
from rollmesh.rpc.reflection import enable_reflection, service_names
from rollmesh.telemetry.logs import fields

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_STOP_GRACE_S = 0.3
_OPTIONS = [
    # Otherwise two servers can bind one port, and share its calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    # Pings end the streams of a caller that vanished, which would count as connected for hours.
    ("grpc.keepalive_time_ms", 3 * KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise a burst of calls ends as CANCELLED before any handler sees it.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


class Server:
    """A service's gRPC server, with health checking, reflection and a metrics registry.

    It binds at once, so that its port is known while the service is still loading.
    """

    def __init__(
        self,
        listen: str,
        credentials: Credentials,
        *,
        advertise: str | None = None,
        health_listen: str | None = None,
        large_messages: bool = True,
    ) -> None:
        self.credentials = credentials
        self.registry = CollectorRegistry()
        self.grpc = grpc_server(
            Interceptor(credentials, self.registry), large_messages=large_messages
        )
        port = _bind(self.grpc, listen, server_tls(credentials) if credentials.tls_ca else None)
        self.address = advertise or f"{split_address(listen)[0]}:{port}"
        self.started = asyncio.Event()
        # Set to ask the service to shut down.
        self.stopping = asyncio.Event()
        self._health = health.aio.HealthServicer()
        self._health_names: list[str] = []
        self._servers = [self.grpc]
        if health_listen:
            # A plaintext port: mutual TLS would reject a probe before it names the health RPC.
            self._servers.append(grpc_server(large_messages=False))
            _bind(self._servers[-1], health_listen, None)

    def connect(self, peer: str, *, large_messages: bool = True) -> Channel:
        """Open a channel to a peer, with this server's credentials."""
        return Channel(peer, self.credentials, large_messages=large_messages)

    async def report_health(self, *, is_serving: bool) -> None:
        """Set the status that health checks get. Calls are served either way."""
        reply = health_pb2.HealthCheckResponse
        for name in self._health_names:
            await self._health.set(name, reply.SERVING if is_serving else reply.NOT_SERVING)

    async def report_unhealthy(self) -> None:
        """Report NOT_SERVING from now on, whatever `report_health` is later told."""
        await self._health.enter_graceful_shutdown()

    @asynccontextmanager
    async def serving(
        self, *protos: FileDescriptor, is_healthy: bool = True
    ) -> AsyncIterator[None]:
        """Serve the services of these proto files, whose servicers have been added to `grpc`."""
        enable_reflection(self.grpc, protos)
        self._health_names = ["", *service_names(protos)]
        await self.report_health(is_serving=is_healthy)
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            await server.start()
        self.started.set()
        log.info("serving", extra=fields(address=self.address))
        try:
            yield
        finally:
            self.stopping.set()
            await self.report_unhealthy()
            await asyncio.gather(*(server.stop(_STOP_GRACE_S) for server in self._servers))


def grpc_server(*interceptors: grpc.aio.ServerInterceptor, large_messages: bool) -> grpc.aio.Server:
    """A bare gRPC server with the mesh's options. `large_messages` is as for `Channel`."""
    options = [*_OPTIONS, *([] if large_messages else FIXED_WINDOW)]
    server = grpc.aio.server(options=options, interceptors=interceptors)
    # Generated code adds each method twice, as a generic handler and as a registered one. With
    # the second kind, grpc.aio waits anew on every method's task for each call that arrives.
    vars(server)["add_registered_method_handlers"] = lambda service, handlers: None
    return server


def _bind(server: grpc.aio.Server, listen: str, tls: grpc.ServerCredentials | None) -> int:
    try:
        return server.add_secure_port(listen, tls) if tls else server.add_insecure_port(listen)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {listen}: the port is in use, or the host is not this one"
        ) from None
