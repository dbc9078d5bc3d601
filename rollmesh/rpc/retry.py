"""Calls that wait out a peer's restart, or its overload."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn, TypeVar

import grpc

from rollmesh.errors import Unavailable
from rollmesh.limits import CHUNK_BYTES
from rollmesh.utils.aio import race

log = logging.getLogger(__name__)

Request = TypeVar("Request")
Reply = TypeVar("Reply")

CALL_TIMEOUT_S = 60.0
BULK_TIMEOUT_S = 600.0
# Long enough for a trainer to load a large model again.
PATIENCE_S = 900.0
PATIENCE_WHEN_STOPPING_S = 10.0
RETRY_PAUSE_S = 0.25

# None of these says whether the server acted, so only idempotent calls may be retried.
# A server that is shutting down can answer CANCELLED.
TRANSIENT = frozenset(
    {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED}
)


# The trailer that marks an overload. gRPC gives an oversized message the same status code, and no
# retry cures that.
PUSHBACK = ("grpc-retry-pushback-ms", str(int(RETRY_PAUSE_S * 1000)))
_LONGEST_PAUSE_S = 5.0
_CUT_WHILE_WRITING = re.compile('Internal error from Core|Failed "execute_batch"')


def is_away(error: grpc.aio.AioRpcError) -> bool:
    # grpc.aio reports INTERNAL when a stream breaks while it is writing a request.
    is_cut = error.code() == grpc.StatusCode.INTERNAL and _CUT_WHILE_WRITING.match(
        error.details() or ""
    )
    return error.code() in TRANSIENT or bool(is_cut)


def is_overload(error: grpc.aio.AioRpcError) -> bool:
    trailers = error.trailing_metadata() or ()
    is_exhausted = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return is_exhausted and any(key == PUSHBACK[0] for key, _ in trailers)


def is_transient(error: grpc.aio.AioRpcError) -> bool:
    return is_away(error) or is_overload(error)


async def with_retries(
    attempt: Callable[[], Awaitable[Reply]],
    patience_s: float = PATIENCE_S,
    retry_if: Callable[[grpc.aio.AioRpcError], bool] = is_transient,
) -> Reply:
    """Repeat an idempotent call until the peer takes it, or has not for `patience_s`."""
    deadline, back_off_s = None, RETRY_PAUSE_S
    while True:
        try:
            return await attempt()
        except grpc.aio.AioRpcError as error:
            if not retry_if(error):
                raise
            if deadline is None:
                deadline = time.monotonic() + patience_s
                log.info("retrying after %s", describe(error))
            if time.monotonic() >= deadline:
                raise
            pause_s = RETRY_PAUSE_S
            if is_overload(error):
                # At random, or all who were turned away together would come back together.
                pause_s = back_off_s * random.uniform(1, 2)
                back_off_s = min(2 * back_off_s, _LONGEST_PAUSE_S / 2)
        await asyncio.sleep(min(pause_s, deadline - time.monotonic()))


class PeersGone(Unavailable):
    """A service that is stopping should not wait for peers that were stopped with it."""


async def briefly_once(stopping: asyncio.Event, work: Awaitable[Reply]) -> Reply:
    """The result of `work`, which has only a short while left once `stopping` is set."""

    async def give_up() -> NoReturn:
        await stopping.wait()
        await asyncio.sleep(PATIENCE_WHEN_STOPPING_S)
        raise PeersGone("the other services have stopped too")

    reply: Reply = await race(work, give_up())
    return reply


async def call(
    method: "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]",
    request: Request,
    patience_s: float = PATIENCE_S,
) -> Reply:
    return await with_retries(lambda: method(request, timeout=CALL_TIMEOUT_S), patience_s)


def chunks(data: bytes | memoryview) -> Iterator[bytes]:
    """At least one chunk, so that a stream's first message exists."""
    for start in range(0, max(len(data), 1), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


def describe(error: grpc.aio.AioRpcError) -> str:
    return f"{error.code().name}: {error.details()}"
