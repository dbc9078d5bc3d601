"""Which worker gets a request."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar


@dataclass(eq=False)
class Load:
    address: str
    groups: int = 0
    samples: int = 0
    requests_taken: int = 0


Worker = TypeVar("Worker", bound=Load)


def least_loaded(workers: Iterable[Worker], already_tried: Collection[str]) -> Worker:
    """There is no cap here: a full worker queues, and only the ledger limits the total."""
    return min(
        workers,
        key=lambda worker: (worker.address in already_tried, worker.samples, worker.requests_taken),
    )
