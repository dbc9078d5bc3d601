"""Batches small requests into one RPC, whose fixed cost is far above theirs."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from rollmesh.limits import MAX_ENTRIES
from rollmesh.utils.aio import Observable

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class _Entry(Generic[Item, Result]):
    item: Item
    outcome: Result | Exception | None = None


class Batcher(Generic[Item, Result]):
    """Sends items in batches: one call is in flight, and what arrives meanwhile shares the next.

    No item waits for a batch to fill. `send` returns a result for each item. It must be idempotent:
    it runs in one caller's task, and if that is cancelled, another caller sends the rest again.
    """

    def __init__(self, send: Callable[[list[Item]], Awaitable[Sequence[Result]]]) -> None:
        self._send = send
        self._waiting: dict[_Entry[Item, Result], None] = {}
        self._is_sending = Observable(False)

    async def ask(self, item: Item) -> Result:
        """Return the item's result. If its batch's call fails, each caller in it gets the error."""
        entry: _Entry[Item, Result] = _Entry(item)
        self._waiting[entry] = None
        try:
            while entry.outcome is None:
                await self._is_sending.until(lambda busy: entry.outcome is not None or not busy)
                if entry.outcome is None:
                    await self._send_waiting()
        finally:
            self._waiting.pop(entry, None)
        if isinstance(entry.outcome, Exception):
            raise entry.outcome
        return entry.outcome

    async def _send_waiting(self) -> None:
        batch = list(islice(self._waiting, MAX_ENTRIES))
        self._is_sending.set(True)
        try:
            results = await self._send([entry.item for entry in batch])
            for entry, result in zip(batch, results, strict=True):
                entry.outcome = result
        except Exception as error:  # noqa: BLE001 - the callers get it
            for entry in batch:
                entry.outcome = error
        finally:
            self._is_sending.set(False)
        for entry in batch:
            self._waiting.pop(entry, None)
