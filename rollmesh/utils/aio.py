"""Small asyncio helpers that the services share."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from rollmesh.errors import StatusError

T = TypeVar("T")


class Observable(Generic[T]):
    """A value that tasks can wait on."""

    def __init__(self, value: T) -> None:
        self.value = value
        self._changed = asyncio.Event()

    def set(self, value: T) -> None:
        """Replace the value and wake every waiter, even if the new value equals the old."""
        self.value = value
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[T], object]) -> T:
        """Wait until the value meets the condition, and return it."""
        while not condition(self.value):
            await self._changed.wait()
        return self.value

    async def wait_for_change(self, value: T) -> T:
        """Wait until the value differs from `value`, and return it."""
        return await self.until(lambda current: current != value)


async def race(*awaitables: Awaitable[Any]) -> Any:
    """Return the first result or raise the first error, once the others are cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    return next(task for task in tasks if task in done).result()


async def gather_or_cancel(*awaitables: Awaitable[T]) -> list[T]:
    """Like `asyncio.gather`, but the first error also cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        # `gather` would raise a task's error in place of a cancellation that came with it.
        for next_done in asyncio.as_completed(tasks):
            await next_done
        return [task.result() for task in tasks]
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancel tasks whose results are no longer wanted, and wait for their clean-up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def shield(work: Awaitable[T]) -> T:
    """Like `asyncio.shield`, but a `StatusError` after the caller has gone is not logged."""

    async def outcome() -> T | StatusError:
        try:
            return await work
        except StatusError as error:
            return error

    result = await asyncio.shield(outcome())
    if isinstance(result, StatusError):
        raise result
    return result


async def to_daemon_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but on a daemon thread, so stuck work cannot block the exit."""
    return await asyncio.wrap_future(on_daemon_thread(work))


def on_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """The same, for a caller that is not a coroutine."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001 - the caller gets it
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
