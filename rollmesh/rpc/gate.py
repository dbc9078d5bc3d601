"""What every call passes: the bearer token's check, the mapping of errors, and its metrics."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any
from urllib.parse import quote

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram

from rollmesh import errors
from rollmesh.rpc.credentials import BEARER_TOKEN_VARIABLE, Credentials, authorization
from rollmesh.telemetry.metrics import SECONDS_BUCKETS

log = logging.getLogger(__name__)

_Context = grpc.aio.ServicerContext[Any, Any]

_OURS = "/rollmesh.v1."
_HEALTH = "/grpc.health.v1.Health/"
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


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, credentials: Credentials, registry: CollectorRegistry) -> None:
        self._authorization = authorization(credentials)
        self._calls = Counter(
            "rollmesh_rpc_calls",
            "Calls that this server has finished, by status code",
            ["method", "code"],
            registry=registry,
        )
        self._seconds = Histogram(
            "rollmesh_rpc_duration_seconds",
            "The time from a call's start to its end, waiting included",
            ["method"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        path: str = handler_call_details.method
        handler = await continuation(handler_call_details)
        is_ours = handler is not None and path.startswith(_OURS)
        # A caller chooses the path, so only one that is served may become a label.
        method = path.removeprefix(_OURS) if is_ours else "other"
        if not (path.startswith(_HEALTH) or self._admits(handler_call_details.invocation_metadata)):
            self._calls.labels(method, grpc.StatusCode.UNAUTHENTICATED.name).inc()
            # This kind of handler runs before any of the request is read, whatever the method's.
            return grpc.stream_stream_rpc_method_handler(_turn_away)
        if not is_ours:
            return handler

        async def reply(request: Any, context: _Context) -> Any:
            async with self._guarded(method, context):
                return await (handler.unary_unary or handler.stream_unary)(request, context)

        async def stream(request: Any, context: _Context) -> None:
            # Writing from here closes the generator as soon as the caller is gone.
            async with (
                self._guarded(method, context),
                aclosing(handler.unary_stream(request, context)) as replies,
            ):
                async for message in replies:
                    await context.write(message)

        if handler.unary_stream:
            return handler._replace(unary_stream=stream)
        return handler._replace(
            **{"stream_unary" if handler.stream_unary else "unary_unary": reply}
        )

    def _admits(self, metadata: Any) -> bool:
        if self._authorization is None:
            return True
        given = next((value for key, value in metadata or () if key == "authorization"), "")
        return hmac.compare_digest(given.encode(errors="replace"), self._authorization.encode())

    @asynccontextmanager
    async def _guarded(self, method: str, context: _Context) -> AsyncIterator[None]:
        started, code, details = time.monotonic(), grpc.StatusCode.OK, ""
        try:
            yield
        except errors.Refusal as refusal:
            code, details = _CODES[type(refusal)], str(refusal)
        except grpc.aio.AioRpcError as upstream:
            code, details = upstream.code(), upstream.details() or ""
        except (grpc.aio.BaseError, asyncio.CancelledError):
            is_late = context.time_remaining() == 0
            code = grpc.StatusCode.DEADLINE_EXCEEDED if is_late else grpc.StatusCode.CANCELLED
            raise
        except Exception as error:
            log.exception("a handler failed")
            code, details = grpc.StatusCode.INTERNAL, errors.first_line(error)
        finally:
            self._calls.labels(method, code.name).inc()
            self._seconds.labels(method).observe(time.monotonic() - started)
        if code != grpc.StatusCode.OK:
            await context.abort(code, _trimmed(details))


async def _turn_away(requests: Any, context: Any) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"the bearer token is missing or wrong: set {BEARER_TOKEN_VARIABLE}, "
        "or send the header `authorization: Bearer TOKEN`",
    )


def _trimmed(details: str) -> str:
    short = details[:_MAX_DETAILS_BYTES].encode(errors="replace").decode()
    while len(quote(short, safe=" ")) > _MAX_DETAILS_BYTES:
        short = short[: len(short) * 3 // 4]
    if short == details:
        return details
    log.warning("an error was trimmed in its reply: %.20000s", details)
    return short + "..."
