"""What every call passes: the bearer token, the limits, the mapping of errors, and metrics."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf import descriptor_pool, message_factory
from prometheus_client import CollectorRegistry, Counter, Histogram

from rollmesh import errors, limits
from rollmesh.rpc.credentials import BEARER_TOKEN_VARIABLE, Credentials, authorization
from rollmesh.rpc.message_limits import SMALL_BYTES, parse
from rollmesh.rpc.quotas import Quota
from rollmesh.rpc.retry import PUSHBACK, is_overload
from rollmesh.telemetry.metrics import SECONDS_BUCKETS
from rollmesh.utils.redaction import redact_text

log = logging.getLogger(__name__)

_Context = grpc.aio.ServicerContext[Any, Any]

_OURS = "/rollmesh.v1."
_HEALTH = "/grpc.health.v1.Health/"
# Details travel as metadata, and too much of it turns any reply into RESOURCE_EXHAUSTED.
_MAX_DETAILS_BYTES = 2048
_DRAIN_S = 5
_CODES = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.FailedPrecondition: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Aborted: grpc.StatusCode.ABORTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Internal: grpc.StatusCode.INTERNAL,
}
# These carry training, whose total no server may lower, so their servicers do the counting.
_SELF_LIMITED = ("/Generate", "/GenerateStream")


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, credentials: Credentials, registry: CollectorRegistry) -> None:
        self._authorization = authorization(credentials)
        self._open = Quota(limits.MAX_CALLS_PER_RPC, "open calls of one RPC")
        self._guarded_handlers: dict[str, Any] = {}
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
        if path not in self._guarded_handlers:
            self._guarded_handlers[path] = self._guard(handler, method, _request_type(path))
        return self._guarded_handlers[path]

    def _guard(self, handler: Any, method: str, kind: Any) -> Any:
        # gRPC would answer bytes that do not parse with UNKNOWN, and log a traceback.
        handler = handler._replace(request_deserializer=None)

        async def reply(data: bytes, context: _Context) -> Any:
            async with self._guarded(method, context):
                return await handler.unary_unary(await _parsed(kind, data), context)

        async def collect(pieces: AsyncIterator[bytes], context: _Context) -> Any:
            async with self._guarded(method, context):
                remaining = aiter(pieces)
                try:
                    return await handler.stream_unary(_parsed_stream(kind, remaining), context)
                except errors.StatusError:
                    await _drain(remaining)
                    raise

        async def stream(data: bytes, context: _Context) -> None:
            # Writing from here closes the generator as soon as the caller is gone.
            async with (
                self._guarded(method, context),
                aclosing(handler.unary_stream(await _parsed(kind, data), context)) as replies,
            ):
                async for message in replies:
                    async with _unless_stalled():
                        await context.write(message)

        if handler.unary_stream:
            return handler._replace(unary_stream=_letting_go(stream))
        if handler.stream_unary:
            return handler._replace(stream_unary=_letting_go(collect))
        return handler._replace(unary_unary=_letting_go(reply))

    def _admits(self, metadata: Any) -> bool:
        if self._authorization is None:
            return True
        given = next((value for key, value in metadata or () if key == "authorization"), "")
        return hmac.compare_digest(given.encode(errors="replace"), self._authorization.encode())

    @asynccontextmanager
    async def _guarded(self, method: str, context: _Context) -> AsyncIterator[None]:
        started, code, details = time.monotonic(), grpc.StatusCode.OK, ""
        is_overloaded = False
        try:
            with nullcontext() if method.endswith(_SELF_LIMITED) else self._open.hold(key=method):
                yield
        except errors.StatusError as refusal:
            code = next(code for kind, code in _CODES.items() if isinstance(refusal, kind))
            details, is_overloaded = str(refusal), isinstance(refusal, errors.Overloaded)
        except grpc.aio.AioRpcError as upstream:
            code, details = upstream.code(), upstream.details() or ""
            is_overloaded = is_overload(upstream)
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
            await context.abort(
                code, redact_text(_trimmed(details)), (PUSHBACK,) if is_overloaded else ()
            )


def _letting_go(behaviour: Any) -> Any:
    """gRPC keeps an abort in a cycle, so its frames would hold the request until a collection."""

    async def run(request: Any, context: _Context) -> Any:
        try:
            return await behaviour(request, context)
        except grpc.aio.AbortError as abort:
            del request
            abort.__context__ = None
            raise abort.with_traceback(None) from None

    return run


def _request_type(path: str) -> Any:
    method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
    return message_factory.GetMessageClass(method.input_type)


async def _parsed(kind: Any, data: bytes) -> Any:
    if len(data) <= SMALL_BYTES:
        return parse(kind, data)
    return await asyncio.to_thread(parse, kind, data)


async def _parsed_stream(kind: Any, pieces: AsyncIterator[bytes]) -> AsyncIterator[Any]:
    while True:
        async with _unless_stalled():
            data = await anext(pieces, None)
        if data is None:
            return
        yield await _parsed(kind, data)


async def _drain(pieces: AsyncIterator[bytes]) -> None:
    """A grpc.aio caller who is still writing would see INTERNAL in place of the refusal."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_S):
            async for _ in pieces:
                pass


@asynccontextmanager
async def _unless_stalled() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limits.MAX_STALL_S):
            yield
    except TimeoutError:
        raise errors.Unavailable(f"the stream stood still for {limits.MAX_STALL_S} s") from None


async def _turn_away(requests: Any, context: Any) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"the bearer token is missing or wrong: set {BEARER_TOKEN_VARIABLE}, "
        "or send the header `authorization: Bearer TOKEN`. Unless its config sets one, a run of "
        "`train` or `up` has it in the file `token` in its folder",
    )


def _trimmed(details: str) -> str:
    short = details[:_MAX_DETAILS_BYTES].encode(errors="replace").decode()
    while len(quote(short, safe=" ")) > _MAX_DETAILS_BYTES:
        short = short[: len(short) * 3 // 4]
    if short == details:
        return details
    log.warning("an error was trimmed in its reply: %.20000s", details)
    return short + "..."
