"""Retries for calls to a peer that is restarting or overloaded."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import grpc

from rollmesh.errors import Unavailable
from rollmesh.utils.aio import race

log = logging.getLogger(__name__)

Request = TypeVar("Request")
Reply = TypeVar("Reply")

CALL_TIMEOUT_S = 60.0
BULK_TIMEOUT_S = 600.0
# Long enough for a trainer to load a large model again.
RETRY_DEADLINE_S = 900.0
SHUTDOWN_GRACE_S = 10.0
RETRY_PAUSE_S = 0.25

# None of these says whether the server acted, so only idempotent calls may be retried.
# A server that is shutting down can respond with CANCELLED.
TRANSIENT = frozenset(
    {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED}
)


# The trailer that marks an overload. gRPC gives an oversized message the same status code, and no
# retry cures that.
PUSHBACK = ("grpc-retry-pushback-ms", str(int(RETRY_PAUSE_S * 1000)))
_MAX_PAUSE_S = 5.0
_CUT_WHILE_WRITING = re.compile('Internal error from Core|Failed "execute_batch"')


def is_unreachable(error: grpc.aio.AioRpcError) -> bool:
    """Whether the peer is down, restarting or too slow to respond."""
    # grpc.aio reports INTERNAL when a stream breaks while it is writing a request.
    is_cut = error.code() == grpc.StatusCode.INTERNAL and _CUT_WHILE_WRITING.match(
        error.details() or ""
    )
    return error.code() in TRANSIENT or bool(is_cut)


def is_overload(error: grpc.aio.AioRpcError) -> bool:
    """Whether the peer rejected the call because a quota is full."""
    trailers = error.trailing_metadata() or ()
    is_exhausted = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return is_exhausted and any(key == PUSHBACK[0] for key, _ in trailers)


def is_transient(error: grpc.aio.AioRpcError) -> bool:
    """Whether a later retry may succeed."""
    return is_unreachable(error) or is_overload(error)


async def with_retries(
    attempt: Callable[[], Awaitable[Reply]],
    retry_deadline_s: float = RETRY_DEADLINE_S,
    retry_if: Callable[[grpc.aio.AioRpcError], bool] = is_transient,
) -> Reply:
    """Retry an idempotent call, for up to `retry_deadline_s` after its first failure."""
    deadline, backoff_s = None, RETRY_PAUSE_S
    while True:
        try:
            return await attempt()
        except grpc.aio.AioRpcError as error:
            if not retry_if(error):
                raise
            if deadline is None:
                deadline = time.monotonic() + retry_deadline_s
                log.info("retrying after %s", describe_rpc_error(error))
            if time.monotonic() >= deadline:
                raise
            pause_s = RETRY_PAUSE_S
            if is_overload(error):
                # Jitter, or callers that were rejected together would all retry together.
                pause_s = backoff_s * random.uniform(1, 2)
                backoff_s = min(2 * backoff_s, _MAX_PAUSE_S / 2)
        await asyncio.sleep(min(pause_s, deadline - time.monotonic()))


class ShutdownTimeout(Unavailable):
    """This service is stopping, and its peers, which were probably stopped too, do not respond."""


async def with_shutdown_grace(stopping: asyncio.Event, work: Awaitable[Reply]) -> Reply:
    """Await `work`, but raise `ShutdownTimeout` if it outlasts `stopping` by `SHUTDOWN_GRACE_S`."""

    async def give_up() -> NoReturn:
        await stopping.wait()
        await asyncio.sleep(SHUTDOWN_GRACE_S)
        raise ShutdownTimeout("the other services have stopped too")

    reply: Reply = await race(work, give_up())
    return reply


async def call(
    method: "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]",
    request: Request,
    retry_deadline_s: float = RETRY_DEADLINE_S,
) -> Reply:
    """Make an idempotent unary call, with a timeout and retries."""
    return await with_retries(lambda: method(request, timeout=CALL_TIMEOUT_S), retry_deadline_s)


def describe_rpc_error(error: grpc.aio.AioRpcError) -> str:
    """An RPC error's status code and details, for a message."""
    return f"{error.code().name}: {error.details()}"
