"""Cache-aware load balancing: which worker gets a request."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

# A cached prefix never draws a request to a worker above this multiple of the mean load.
MAX_LOAD_RATIO = 1.5


@dataclass(eq=False, slots=True)
class WorkerLoad:
    """What a worker has in flight. Its load is its `samples`."""

    address: str
    groups: int = 0
    samples: int = 0
    requests_taken: int = 0
    # Changes whenever the worker's prefix cache is known to have been emptied.
    cache_epoch: int = 0


WorkerT = TypeVar("WorkerT", bound=WorkerLoad)


def choose_worker(
    workers: Collection[WorkerT],
    matches: Collection[WorkerT],
    match_rate: float,
    already_tried: Collection[str],
) -> WorkerT:
    """Choose a worker with the prompt's prefix cached, or if those are busy, the least loaded.

    `matches` have `match_rate` of the prompt cached. The least loaded of them wins if its load
    exceeds the lowest by at most `match_rate` times the mean load. So a fully cached prompt is
    worth a longer queue, and a shared system prompt is worth little.

    There is no cap here: a full worker queues, and only the ledger limits the total.
    """
    candidates = _untried(workers, already_tried) or workers
    loads = [worker.samples for worker in candidates]
    least = min(loads)
    if matches := _untried(matches, already_tried):
        match = min(matches, key=attrgetter("samples", "requests_taken"))
        mean = sum(loads) / len(loads)
        if match.samples <= min(least + match_rate * mean, MAX_LOAD_RATIO * mean):
            return match
    tied = [worker for worker in candidates if worker.samples == least]
    return min(tied, key=attrgetter("requests_taken"))


def _untried(workers: Collection[WorkerT], already_tried: Collection[str]) -> Collection[WorkerT]:
    if not already_tried:
        return workers
    return [worker for worker in workers if worker.address not in already_tried]
