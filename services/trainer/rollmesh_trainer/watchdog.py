"""The thread that computes, and the watchdog that ends the wait for it when it hangs."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollmesh.errors import StuckThread

T = TypeVar("T")

_POLLS = 10


class ComputeThread:
    """Runs blocking work on the model, one piece at a time, while the event loop goes on."""

    def __init__(self, progress: Callable[[], int], limit_s: float) -> None:
        self._thread = ThreadPoolExecutor(1, "trainer")
        self._progress = progress
        self._limit_s = limit_s

    async def __call__(self, work: Callable[[], T]) -> T:
        result = asyncio.get_running_loop().run_in_executor(self._thread, work)
        return await unless_stuck(result, self._progress, self._limit_s)


async def unless_stuck(work: asyncio.Future[T], progress: Callable[[], int], limit_s: float) -> T:
    """Wait for `work`, but raise `StuckThread` once `progress` has stood still for `limit_s`.

    It counts polls and not seconds, so a time in which the process was frozen is one poll.
    """
    seen, idle_polls = progress(), 0
    try:
        while idle_polls < _POLLS:
            await asyncio.wait([work], timeout=limit_s / _POLLS)
            if work.done():
                return work.result()
            before, seen = seen, progress()
            idle_polls = idle_polls + 1 if seen == before else 0
    finally:
        work.cancel()
    raise StuckThread(
        "the trainer finished no micro-batch, update, checkpoint or export within "
        f"trainer.timeout_s ({limit_s:g} s)"
    )
