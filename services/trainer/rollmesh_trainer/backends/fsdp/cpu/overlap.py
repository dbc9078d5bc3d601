"""More threads for a trainer with one core. They use whichever core a worker leaves idle."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")

# Each job that waits keeps its tensors alive.
_MAX_WAITING = 8


class OverlapThreads:
    """Jobs may run in any order, and each gives the same bits on either thread.

    So a replay is exact, as it would not be if the number of torch's own threads changed. Those
    also wait for each other in every operation, which is slow when one of them shares its core.
    """

    def __init__(self, device: torch.device) -> None:
        is_worth_it = device.type == "cpu" and torch.get_num_threads() == 1
        self._thread = ThreadPoolExecutor(1, "sideline") if is_worth_it else None
        self._ahead = ThreadPoolExecutor(1, "ahead") if is_worth_it else None
        self._jobs: deque[tuple[Future[object], Callable[[], object]]] = deque()

    def ahead(self, job: Callable[[], T]) -> Callable[[], T]:
        """Returns what gives the job's result. Without threads, the job runs only then."""
        return self._ahead.submit(job).result if self._ahead else job

    def do(self, job: Callable[[], object]) -> None:
        while self._jobs and self._jobs[0][0].done():
            self._jobs.popleft()[0].result()
        if self._thread and len(self._jobs) < _MAX_WAITING:
            self._jobs.append((self._thread.submit(job), job))
        else:
            job()

    def finish(self) -> None:
        """Returns once every job is done. The caller takes back those that have not begun."""
        while self._jobs:
            future, job = self._jobs.pop()
            if future.cancel():
                job()
            else:
                future.result()
