"""Bounds on what a service holds at once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rollmesh import limits
from rollmesh.errors import Overloaded
from rollmesh.v1.generation_pb2 import PURPOSE_TRAIN, GenerateRequest


class Quota:
    """Each key has the whole limit to itself."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit = limit
        self._what = what
        self._held: Counter[str] = Counter()

    @contextmanager
    def hold(self, amount: int = 1, *, key: str = "") -> Iterator[None]:
        if self._held[key] + amount > self._limit:
            raise Overloaded(f"overloaded: the limit is {self._limit} {self._what}; retry later")
        self._held[key] += amount
        try:
            yield
        finally:
            self._held[key] -= amount
            if not self._held[key]:
                del self._held[key]


class Admission:
    """For `Generate`. Training has no total here, since only the staleness service may set one."""

    def __init__(self, service: str, max_evaluations: int) -> None:
        where = f"evaluation requests in {service}"
        self._evaluations = Quota(max_evaluations, where)
        self._bytes = Quota(limits.MAX_EVALUATION_BYTES, f"bytes of {where}")
        self._repeats = Quota(
            limits.MAX_CALLS_PER_CAPACITY_TOKEN, f"calls under one capacity token in {service}"
        )

    @contextmanager
    def admit(self, request: GenerateRequest) -> Iterator[None]:
        if is_training(request):
            with self._repeats.hold(key=request.capacity_token):
                yield
        else:
            with self._evaluations.hold(), self._bytes.hold(request.ByteSize()):
                yield


def is_training(request: GenerateRequest) -> bool:
    return request.purpose == PURPOSE_TRAIN and bool(request.capacity_token)


def sample_count(request: GenerateRequest) -> int:
    """An absurd size is refused later, and must not weigh on other requests meanwhile."""
    return request.group_size if 1 <= request.group_size <= limits.MAX_GROUP_SIZE else 1
