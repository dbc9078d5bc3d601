"""A second thread for the trainer, which gets a core whenever the workers leave one idle."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

# Each job that waits keeps its tensors alive.
_MAX_WAITING = 8


class Sideline:
    """Jobs may run in any order, and each gives the same bits on either thread.

    That is what more of torch's own threads would not do. They also wait for each other in every
    operation, which costs more than it gains when one of them shares its core.
    """

    def __init__(self, device: torch.device) -> None:
        is_worth_it = device.type == "cpu" and torch.get_num_threads() == 1
        self._thread = ThreadPoolExecutor(1, "sideline") if is_worth_it else None
        self._jobs: deque[tuple[Future[object], Callable[[], object]]] = deque()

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
