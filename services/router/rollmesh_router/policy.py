"""Which worker gets a request."""

from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

# How far beyond the least loaded worker a prompt is followed, as a share of the mean load.
DETOUR = 0.5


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
    workers: Collection[Worker], holders: Collection[Worker], already_tried: Collection[str]
) -> Worker:
    """A holder of the prompt's prefix unless it is overloaded, and else the least loaded worker.

    There is no cap here: a full worker queues, and only the ledger limits the total.
    """
    candidates = _untried(workers, already_tried) or workers
    loads = [worker.samples for worker in candidates]
    least = min(loads)
    if holders := _untried(holders, already_tried):
        holder = min(holders, key=attrgetter("samples", "requests_taken"))
        if holder.samples - least <= DETOUR * sum(loads) / len(loads):
            return holder
    tied = [worker for worker in candidates if worker.samples == least]
    return min(tied, key=attrgetter("requests_taken"))


def _untried(workers: Collection[Worker], already_tried: Collection[str]) -> Collection[Worker]:
    if not already_tried:
        return workers
    return [worker for worker in workers if worker.address not in already_tried]
