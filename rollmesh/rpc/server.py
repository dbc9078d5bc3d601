"""The gRPC server that every service runs in."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rollmesh import errors
from rollmesh.limits import MAX_REQUEST_BYTES
from rollmesh.rpc.channels import KEEPALIVE_MS

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_STOP_GRACE_S = 0.3
# Details travel as metadata, and too much of it turns any reply into RESOURCE_EXHAUSTED.
_MAX_DETAILS_BYTES = 2048
_CODES = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.FailedPrecondition: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Aborted: grpc.StatusCode.ABORTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Internal: grpc.StatusCode.INTERNAL,
}
_OPTIONS = [
    # Otherwise two servers can bind one port, and share its calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    # Otherwise a burst of calls ends as CANCELLED before any handler sees it.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


class Server:
    """Binds at once, so that its port is known while the service is still loading."""

    def __init__(self, listen: str, advertise: str | None = None) -> None:
        self.grpc = grpc.aio.server(options=_OPTIONS, interceptors=[_StatusCodes()])
        try:
            port = self.grpc.add_insecure_port(listen)
        except RuntimeError:
            raise errors.InputError(f"cannot listen on {listen}; is the port in use?") from None
        self.address = advertise or f"{listen.rpartition(':')[0]}:{port}"
        self.started = asyncio.Event()
        # Set to ask the service to wind up.
        self.stopping = asyncio.Event()
        self._health = health.aio.HealthServicer()

    @asynccontextmanager
    async def serving(self, *protos: FileDescriptor) -> AsyncIterator[None]:
        """Serve the services of these proto files, whose servicers have been added to `grpc`."""
        names = [entry.full_name for proto in protos for entry in proto.services_by_name.values()]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )
        for name in ("", *names):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self.grpc.start()
        self.started.set()
        log.info("serving on %s", self.address)
        try:
            yield
        finally:
            self.stopping.set()
            await self._health.enter_graceful_shutdown()
            await self.grpc.stop(_STOP_GRACE_S)


class _StatusCodes(grpc.aio.ServerInterceptor):
    """Turns the exceptions of every rollmesh handler into status codes."""

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not handler_call_details.method.startswith("/rollmesh."):
            return handler
        if handler.unary_stream:
            return handler._replace(unary_stream=_guard_stream(handler.unary_stream))
        if handler.stream_unary:
            return handler._replace(stream_unary=_guard(handler.stream_unary))
        return handler._replace(unary_unary=_guard(handler.unary_unary))


def _guard(method: Callable[[Any, Context], Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    async def guarded(request: Any, context: Context) -> Any:
        async with _mapped_errors(context):
            return await method(request, context)

    return guarded


def _guard_stream(
    method: Callable[[Any, Context], AsyncGenerator[Any, None]],
) -> Callable[..., Awaitable[None]]:
    async def guarded(request: Any, context: Context) -> None:
        # Writing from here closes the generator as soon as the caller is gone.
        async with _mapped_errors(context), aclosing(method(request, context)) as replies:
            async for reply in replies:
                await context.write(reply)

    return guarded


@asynccontextmanager
async def _mapped_errors(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except errors.Refusal as refusal:
        await context.abort(_CODES[type(refusal)], _trimmed(str(refusal)))
    except grpc.aio.AioRpcError as upstream:
        await context.abort(upstream.code(), _trimmed(upstream.details() or ""))
    except grpc.aio.BaseError:
        raise
    except Exception as error:
        log.exception("a handler failed")
        await context.abort(grpc.StatusCode.INTERNAL, _trimmed(errors.first_line(error)))


def _trimmed(details: str) -> str:
    short = details[:_MAX_DETAILS_BYTES].encode(errors="replace").decode()
    while len(quote(short, safe=" ")) > _MAX_DETAILS_BYTES:
        short = short[: len(short) * 3 // 4]
    if short == details:
        return details
    log.warning("an error was trimmed in its reply: %.20000s", details)
    return short + "..."
