"""Loopback proxies between services: a `Link` can be cut, and a `Relay` can tamper with replies."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import grpc

from rollmesh.rpc.addresses import split_address
from rollmesh.utils.aio import Observable, race

_RELAY_SERVER = [
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
]
_RELAY_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


class Link:
    """Carries TCP. While it is "silent" bytes wait, and while it is "reset" connections fail."""

    def __init__(self, target: str) -> None:
        self.state = Observable("open")
        # How often it has held bytes back or ended a connection.
        self.hits = 0
        self._target = target

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def stop(self) -> None:
        self._server.close()
        self.state.set("reset")

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers = [writer]
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*split_address(self._target))
            writers.append(far_writer)
            await race(
                self._until_reset(), self._pump(reader, far_writer), self._pump(far_reader, writer)
            )
        for each in writers:
            each.close()

    async def _until_reset(self) -> None:
        await self.state.until(lambda state: state == "reset")
        self.hits += 1

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            data = await reader.read(2**16)
            self.hits += self.state.value == "silent"
            await self.state.until(lambda state: state == "open")
            if not data:
                return
            writer.write(data)
            await writer.drain()


class LoseReply(Exception):
    """The service has acted, and its caller hears only that the call failed."""


@dataclass
class Trap:
    """Tampers with one reply of an RPC."""

    method: str
    # Returns the reply to pass on, or raises `LoseReply`. It sets `sprung` once it has struck.
    tamper: Callable[[bytes, asyncio.Event], bytes]
    sprung: asyncio.Event = field(default_factory=asyncio.Event)


class Relay(grpc.GenericRpcHandler):
    """Stands before a service and forwards its calls. In a tiny job each request is one message."""

    def __init__(self, target: str) -> None:
        self._channel = grpc.aio.insecure_channel(target, _RELAY_CHANNEL)
        self._server = grpc.aio.server(handlers=[self], options=_RELAY_SERVER)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._trap: Trap | None = None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(0)
        await self._channel.close()

    @contextmanager
    def armed(self, trap: Trap) -> Iterator[None]:
        self._trap = trap
        try:
            yield
        finally:
            self._trap = None

    def service(self, handler_call_details: Any) -> Any:
        path: str = handler_call_details.method

        async def forward(request: bytes, context: Any) -> AsyncIterator[bytes]:
            replies = self._channel.unary_stream(path)(request, timeout=context.time_remaining())
            try:
                async for reply in replies:
                    trap = self._trap
                    is_caught = trap and path.endswith(f"/{trap.method}")
                    if trap and is_caught and not trap.sprung.is_set():
                        reply = trap.tamper(reply, trap.sprung)
                    yield reply
            except LoseReply:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), error.details())
            finally:
                replies.cancel()

        return grpc.unary_stream_rpc_method_handler(forward)
