"""Ends the wait for a computation that has stopped moving."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from rollmesh.errors import Stuck

T = TypeVar("T")

_LOOKS = 10


async def unless_stuck(work: asyncio.Future[T], progress: Callable[[], int], limit_s: float) -> T:
    """It counts looks and not seconds, so a time in which the process was frozen is one look."""
    seen, idle_looks = progress(), 0
    try:
        while idle_looks < _LOOKS:
            await asyncio.wait([work], timeout=limit_s / _LOOKS)
            if work.done():
                return work.result()
            before, seen = seen, progress()
            idle_looks = idle_looks + 1 if seen == before else 0
    finally:
        work.cancel()
    raise Stuck(
        "the trainer finished no micro-batch, update, checkpoint or export within "
        f"trainer.timeout_s ({limit_s:g} s)"
    )
