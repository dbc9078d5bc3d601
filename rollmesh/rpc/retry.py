"""Calls that wait out a peer's restart."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import grpc

from rollmesh.limits import CHUNK_BYTES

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


async def persistently(
    attempt: Callable[[], Awaitable[Reply]], patience_s: float = PATIENCE_S
) -> Reply:
    """Repeat an idempotent call until the peer answers, or has been away for `patience_s`."""
    first_failure = None
    while True:
        try:
            return await attempt()
        except grpc.aio.AioRpcError as error:
            if error.code() not in TRANSIENT:
                raise
            if first_failure is None:
                first_failure = time.monotonic()
                log.info("retrying after %s", describe(error))
            if time.monotonic() - first_failure >= patience_s:
                raise
        await asyncio.sleep(RETRY_PAUSE_S)


async def call(
    method: "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]",
    request: Request,
    patience_s: float = PATIENCE_S,
) -> Reply:
    return await persistently(lambda: method(request, timeout=CALL_TIMEOUT_S), patience_s)


def chunks(data: bytes | memoryview) -> Iterator[bytes]:
    """At least one chunk, so that a stream's first message exists."""
    for start in range(0, max(len(data), 1), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


def describe(error: grpc.aio.AioRpcError) -> str:
    return f"{error.code().name}: {error.details()}"
