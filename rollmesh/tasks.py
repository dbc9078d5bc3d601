"""Small asyncio tools that the services share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Watched(Generic[T]):
    """A value that tasks can wait on."""

    def __init__(self, value: T) -> None:
        self.value = value
        self._changed = asyncio.Event()

    def set(self, value: T) -> None:
        self.value = value
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[T], object]) -> T:
        while not condition(self.value):
            await self._changed.wait()
        return self.value

    async def other_than(self, value: T) -> T:
        return await self.until(lambda current: current != value)


async def race(*awaitables: Awaitable[Any]) -> Any:
    """Return the first result or raise the first error, once the others are cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    return next(task for task in tasks if task in done).result()


async def all_of(*awaitables: Awaitable[T]) -> list[T]:
    """Like `asyncio.gather`, but the first error also cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancel tasks whose results are no longer wanted, and wait for their clean-up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
