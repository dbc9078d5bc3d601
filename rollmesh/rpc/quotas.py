"""Quotas on the work that a service has in flight."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rollmesh import limits
from rollmesh.errors import Overloaded
from rollmesh.v1.generation_pb2 import PURPOSE_TRAIN, GenerateRequest


class Quota:
    """A limit on an amount in use, such as calls or bytes. Each key has the full limit."""

    def __init__(self, limit: int, what: str) -> None:
        self._limit = limit
        self._what = what
        self._used: Counter[str] = Counter()

    @contextmanager
    def hold(self, amount: int = 1, *, key: str = "") -> Iterator[None]:
        """Use `amount` while the block runs, or raise `Overloaded` if it does not fit."""
        if self._used[key] + amount > self._limit:
            raise Overloaded(f"overloaded: the limit is {self._limit} {self._what}; retry later")
        self._used[key] += amount
        try:
            yield
        finally:
            self._used[key] -= amount
            if not self._used[key]:
                del self._used[key]


class GenerateQuotas:
    """The quotas of `Generate`. Training has no total here: only the staleness service sets one."""

    def __init__(self, service: str, max_evaluations: int) -> None:
        where = f"evaluation requests in {service}"
        self._evaluations = Quota(max_evaluations, where)
        self._bytes = Quota(limits.MAX_EVALUATION_BYTES, f"bytes of {where}")
        self._repeats = Quota(
            limits.MAX_CALLS_PER_CAPACITY_TOKEN, f"calls under one capacity token in {service}"
        )

    @contextmanager
    def admit(self, request: GenerateRequest) -> Iterator[None]:
        """Count the request against its quotas while the block runs, or raise `Overloaded`."""
        if is_training(request):
            with self._repeats.hold(key=request.capacity_token):
                yield
        else:
            with self._evaluations.hold(), self._bytes.hold(request.ByteSize()):
                yield


def is_training(request: GenerateRequest) -> bool:
    """Whether the request is for training, under a capacity token."""
    return request.purpose == PURPOSE_TRAIN and bool(request.capacity_token)


def sample_count(request: GenerateRequest) -> int:
    """A request's load. An invalid group size counts as 1, since it is about to be rejected."""
    return request.group_size if 1 <= request.group_size <= limits.MAX_GROUP_SIZE else 1
