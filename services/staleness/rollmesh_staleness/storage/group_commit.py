"""Group commit: operations on the ledger share a transaction, and return once it is on disk."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

from rollmesh.errors import StatusError
from rollmesh.utils.aio import Observable
from rollmesh_staleness.ledger.ledger import Ledger
from rollmesh_staleness.ledger.types import State, Token
from rollmesh_staleness.proto_convert import run_to_proto

T = TypeVar("T")
Operation = Callable[[Ledger], Any]


class GroupCommitter:
    """Applies operations to the ledger in order. Those queued during one commit share the next.

    Only the commit runs on a thread. If the operations did too, each SQL statement and log line
    would hand over the GIL.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._queue: asyncio.Queue[tuple[Operation, asyncio.Future[Any]]] = asyncio.Queue()
        self._revision = Observable(ledger.store.revision)
        # The run's state as of the last commit.
        self.run = Observable(run_to_proto(ledger))

    async def apply(self, operation: Callable[[Ledger], T]) -> T:
        """Run an operation on the ledger, and return its result once that is durable."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((operation, result))
        return await result

    async def read_tokens(self, token_ids: Sequence[str]) -> tuple[list[Token], int]:
        """Return these capacity tokens and the version, all as they are on disk."""
        found = map(self._ledger.outstanding.get, token_ids)
        leased = [token for token in found if token and token.state is State.LEASED]
        # These need not wait for a commit: a caller learns an id only once its grant is on disk,
        # and no change leads back to the leased state.
        if len(leased) == len(token_ids):
            return leased, self.run.value.weights.version
        return await self.apply(
            lambda ledger: ([*map(ledger.token, token_ids)], ledger.run.version)
        )

    async def long_poll(
        self, operation: Callable[[Ledger], T], is_ready: Callable[[T], object], wait_s: float
    ) -> T:
        """Repeat an operation after each change, until its result is ready or time is up."""
        deadline = asyncio.get_running_loop().time() + wait_s
        while True:
            revision = self._revision.value
            result = await self.apply(operation)
            if is_ready(result):
                return result
            try:
                async with asyncio.timeout_at(deadline):
                    await self._revision.wait_for_change(revision)
            except TimeoutError:
                return result

    async def run_forever(self) -> NoReturn:
        """Serve the queue. Any error but a `StatusError` ends it: memory may be ahead of disk."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "ledger") as thread:
            while True:
                batch = [await self._queue.get()]
                batch += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
                batch = [entry for entry in batch if not entry[1].cancelled()]
                outcomes = [self._try_operation(operation) for operation, _ in batch]
                if self._ledger.store.has_changes:
                    await loop.run_in_executor(thread, self._ledger.store.commit)
                    self._announce_changes()
                for (_, result), outcome in zip(batch, outcomes, strict=True):
                    if result.cancelled():
                        continue
                    if isinstance(outcome, StatusError):
                        result.set_exception(outcome)
                    else:
                        result.set_result(outcome)

    def _announce_changes(self) -> None:
        """Wake the run's watchers only if it changed: that costs more than a commit."""
        if (revision := self._ledger.store.revision) != self._revision.value:
            self._revision.set(revision)
            if (run := run_to_proto(self._ledger)) != self.run.value:
                self.run.set(run)

    def _try_operation(self, operation: Operation) -> Any:
        try:
            return operation(self._ledger)
        except StatusError as error:
            return error
