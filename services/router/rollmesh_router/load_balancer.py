"""Which worker gets a request."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

# No prompt is followed to a worker with more than this many times the mean load.
MOST_LOAD = 1.5


@dataclass(eq=False, slots=True)
class Load:
    address: str
    groups: int = 0
    samples: int = 0
    requests_taken: int = 0
    # Changes whenever the worker's prefix cache is known to have been emptied.
    cache: int = 0


Worker = TypeVar("Worker", bound=Load)


def choose(
    workers: Collection[Worker],
    holders: Collection[Worker],
    share_held: float,
    already_tried: Collection[str],
) -> Worker:
    """A holder of the prompt's prefix unless it is overloaded, and else the least loaded worker.

    The more of the prompt it holds, the further it may be ahead of the least loaded: by the mean
    load for all of it. So a system prompt alone hardly tilts the fleet.

    There is no cap here: a full worker queues, and only the ledger limits the total.
    """
    candidates = _untried(workers, already_tried) or workers
    loads = [worker.samples for worker in candidates]
    least = min(loads)
    if holders := _untried(holders, already_tried):
        holder = min(holders, key=attrgetter("samples", "requests_taken"))
        mean = sum(loads) / len(loads)
        if holder.samples <= min(least + share_held * mean, MOST_LOAD * mean):
            return holder
    tied = [worker for worker in candidates if worker.samples == least]
    return min(tied, key=attrgetter("requests_taken"))


def _untried(workers: Collection[Worker], already_tried: Collection[str]) -> Collection[Worker]:
    if not already_tried:
        return workers
    return [worker for worker in workers if worker.address not in already_tried]
