"""The Python client of a run. The driver and the workers use it too."""

import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rollmesh.generation.groups import serialized_chunks
from rollmesh.rpc import channels
from rollmesh.rpc.credentials import Credentials
from rollmesh.rpc.retry import BULK_TIMEOUT_S, Reply, call, is_overload, with_retries
from rollmesh.runs.bearer_token import client_credentials
from rollmesh.runs.endpoints import read_addresses
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.run_metadata import open_run
from rollmesh.v1 import (
    generation_pb2,
    router_pb2,
    router_pb2_grpc,
    staleness_pb2,
    staleness_pb2_grpc,
    trainer_pb2,
    trainer_pb2_grpc,
)


class Client:
    """An asyncio client of one run. Create it inside the event loop, and use it with `async with`.

    Each address is host:port, and is needed only by the methods that call that service. A failed
    call raises `grpc.aio.AioRpcError`. The messages are those of `rollmesh.v1`.

    Args:
        router: The router's address, for `generate`, `generate_stream` and `workers`.
        staleness: The staleness service's address, for `acquire`, `renew`, `release` and `status`.
        trainer: The trainer's address, for `submit`.
        run_id: The run that calls are meant for. By default, the staleness service is asked.
        patience_s: How long a call is retried. Every method retries while its service is
            overloaded, and all but the two that generate also while it is unreachable.
        credentials: By default, they come from the ROLLMESH_* environment variables.
    """

    def __init__(
        self,
        *,
        router: str | None = None,
        staleness: str | None = None,
        trainer: str | None = None,
        run_id: str | None = None,
        patience_s: float = 60.0,
        credentials: Credentials | None = None,
    ) -> None:
        credentials = credentials or Credentials.load()
        addresses = {"router": router, "staleness": staleness, "trainer": trainer}
        self._channels = {
            name: channels.Channel(address, credentials)
            for name, address in addresses.items()
            if address
        }
        self._run_id = run_id
        self._retry_deadline_s = patience_s

    @classmethod
    def from_run_dir(
        cls,
        run_dir: str | Path,
        *,
        patience_s: float = 60.0,
        credentials: Credentials | None = None,
    ) -> Self:
        """Connect to the mesh that `rollmesh up` or `rollmesh train` runs in this folder.

        Without `credentials`, they come from the folder's `token` file, or else from the
        environment and then the run's config. Raises `FileNotFoundError` if no mesh is serving
        there.
        """
        folder = RunDir(Path(run_dir))
        run_id, addresses = read_addresses(folder)
        return cls(
            router=addresses["router"],
            staleness=addresses["staleness"],
            trainer=addresses["trainer"],
            run_id=run_id,
            patience_s=patience_s,
            credentials=credentials or client_credentials(folder, open_run(folder).config),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections, which cancels the calls in flight. `async with` does this."""
        for channel in self._channels.values():
            await channel.close()

    async def run_id(self) -> str:
        """Return the run's id. The client stays with the first run that it finds."""
        if self._run_id is None:
            self._run_id = (await self.status()).run.run_id
        return self._run_id

    async def generate(
        self, request: generation_pb2.GenerateRequest, *, timeout_s: float | None = None
    ) -> generation_pb2.GenerateResponse:
        """Sample and score one group of completions.

        The request is sent unchanged, so it must carry every setting. `timeout_s` is the deadline
        of the whole call; without one it waits for as long as the group takes.
        """
        return await self._retry_overloads(
            lambda remaining_s: self._router.Generate(request, timeout=remaining_s), timeout_s
        )

    async def generate_stream(
        self, request: generation_pb2.GenerateRequest, *, timeout_s: float | None = None
    ) -> AsyncGenerator[generation_pb2.GenerateStreamResponse, None]:
        """Like `generate`, but yield tokens as they are sampled, and then the result.

        Closing the stream stops the work.
        """

        async def start(remaining_s: float | None) -> tuple[Any, Any]:
            events = self._router.GenerateStream(request, timeout=remaining_s)
            return events, await events.read()

        events, event = await self._retry_overloads(start, timeout_s)
        try:
            while event:
                yield event
                event = await events.read()
        finally:
            events.cancel()

    async def acquire(self, count: int, *, wait_s: float = 1.0) -> staleness_pb2.AcquireResponse:
        """Lease up to `count` capacity tokens, each of which permits one training group.

        It waits up to `wait_s` for one to be free. The response also says whether the run is over.
        """
        request = staleness_pb2.AcquireRequest(
            run_id=await self.run_id(), request_id=uuid.uuid4().hex, count=count, wait_s=wait_s
        )
        return await call(self._staleness.Acquire, request, self._retry_deadline_s)

    async def renew(self, capacity_tokens: Iterable[str]) -> list[str]:
        """Extend these leases, and return the ids that are no longer leased."""
        request = staleness_pb2.RenewRequest(
            run_id=await self.run_id(), capacity_tokens=capacity_tokens
        )
        return list((await call(self._staleness.Renew, request, self._retry_deadline_s)).ended)

    async def release(
        self, capacity_token: str, reason: staleness_pb2.ReleaseReason.ValueType, detail: str = ""
    ) -> staleness_pb2.CapacityToken:
        """End a lease without a group, and return the capacity token in its final state."""
        request = staleness_pb2.ReleaseRequest(
            run_id=await self.run_id(), capacity_token=capacity_token, reason=reason, detail=detail
        )
        return (await call(self._staleness.Release, request, self._retry_deadline_s)).token

    async def submit(
        self, capacity_token: str, group: generation_pb2.Group
    ) -> generation_pb2.SubmitOutcome.ValueType:
        """Send the trainer a scored group that was generated under this capacity token."""
        run_id = await self.run_id()

        async def attempt() -> trainer_pb2.SubmitResponse:
            chunks = (
                trainer_pb2.SubmitRequest(run_id=run_id, capacity_token=capacity_token, chunk=chunk)
                for chunk in serialized_chunks(group)
            )
            return await self._trainer.Submit(chunks, timeout=BULK_TIMEOUT_S)

        return (await with_retries(attempt, self._retry_deadline_s)).outcome

    async def status(self) -> staleness_pb2.GetStatusResponse:
        """Return the published version, the capacity tokens by state, and what the run awaits."""
        request = staleness_pb2.GetStatusRequest(run_id=self._run_id or "")
        return await call(self._staleness.GetStatus, request, self._retry_deadline_s)

    async def workers(self) -> list[router_pb2.Worker]:
        """Return the healthy rollout workers, each with its weight version and its load."""
        reply = await call(
            self._router.ListWorkers, router_pb2.ListWorkersRequest(), self._retry_deadline_s
        )
        return list(reply.workers)

    async def _retry_overloads(
        self, attempt: Callable[[float | None], Awaitable[Reply]], timeout_s: float | None
    ) -> Reply:
        """`attempt` gets the seconds that remain. Retrying takes at most half of `timeout_s`."""
        if timeout_s is None:
            return await with_retries(lambda: attempt(None), self._retry_deadline_s, is_overload)
        deadline, retry_s = time.monotonic() + timeout_s, min(self._retry_deadline_s, timeout_s / 2)
        return await with_retries(
            lambda: attempt(deadline - time.monotonic()), retry_s, is_overload
        )

    @cached_property
    def _router(self) -> "router_pb2_grpc.RouterServiceAsyncStub":
        return channels.router_stub(self._channel("router"))

    @cached_property
    def _staleness(self) -> "staleness_pb2_grpc.StalenessServiceAsyncStub":
        return channels.staleness_stub(self._channel("staleness"))

    @cached_property
    def _trainer(self) -> "trainer_pb2_grpc.TrainerServiceAsyncStub":
        return channels.trainer_stub(self._channel("trainer"))

    def _channel(self, service: str) -> channels.Channel:
        if service not in self._channels:
            raise ValueError(f"this call needs the address of a service: pass {service}=...")
        return self._channels[service]
