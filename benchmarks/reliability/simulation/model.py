"""The ledger's rules, written a second time. It shares no logic with the ledger, and has no disk.

Its methods take the ledger's arguments and return its results, or raise its errors.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rollmesh.errors import Aborted, FailedPrecondition, NotFound
from rollmesh_staleness.ledger.types import Evaluation, Limits


@dataclass(slots=True)
class Grant:
    id: str
    slot: int
    floor: int
    deadline: int
    granted_at: float
    renewed_at: float
    # The state, or for a released capacity token the reason.
    outcome: str = "leased"
    # The step that trains it, or before which it ended.
    step: int = 0


class Model:
    def __init__(self, limits: Limits, clock: Callable[[], float]) -> None:
        self.limits = limits
        self._clock = clock
        self.version, self.digest, self.epoch = 0, "", 0
        self.has_failed = False
        self.grants: dict[str, Grant] = {}
        self.outstanding: dict[str, Grant] = {}
        self.batches: list[list[Grant]] = []
        self.holds: set[str] = set()
        self.results: dict[tuple[int, str], float | None] = {}
        self.abandoned: set[int] = set()
        self._requests: dict[str, list[Grant]] = {}
        self._ended_before: dict[int, list[Grant]] = {}
        self._lost_attempts: Counter[int] = Counter()
        self._slots_to_retry: set[int] = set()
        self._slots_begun = 0
        self._fruitless = 0
        self._epoch_request = ""

    @property
    def is_finished(self) -> bool:
        return self.version == self.limits.steps and not self.holds

    @property
    def is_running(self) -> bool:
        return not self.is_finished and not self.has_failed

    def having(self, outcome: str) -> list[Grant]:
        return [grant for grant in self.outstanding.values() if grant.outcome == outcome]

    def free(self) -> int:
        if not self.is_running or not self.digest:
            return 0
        limits, outstanding = self.limits, len(self.outstanding)
        room = min(
            limits.max_concurrent_groups - len(self.having("leased")),
            (limits.lookahead + 1) * limits.groups_per_step - outstanding,
            (limits.steps - self.version) * limits.groups_per_step - outstanding,
        )
        return max(room, 0)

    def acquire(self, request_id: str, count: int, new_ids: Iterable[str]) -> list[Grant]:
        """Ids are random, so they are the one thing that the model takes from the ledger."""
        if self._requests.get(request_id):
            return self._requests[request_id]
        granted, ids, now = [], iter(new_ids), self._clock()
        for _ in range(min(count, self.free())):
            slot = min(self._slots_to_retry, default=self._slots_begun)
            self._slots_to_retry.discard(slot)
            self._slots_begun = max(self._slots_begun, slot + 1)
            deadline = self.version + self.limits.max_staleness
            grant = Grant(next(ids, "missing"), slot, self.version, deadline, now, now)
            self.grants[grant.id] = self.outstanding[grant.id] = grant
            granted.append(grant)
        self._requests[request_id] = granted
        return granted

    def token(self, token_id: str) -> Grant:
        if token_id not in self.grants:
            raise NotFound(token_id)
        return self.grants[token_id]

    def renew(self, token_ids: list[str]) -> list[str]:
        leased = {grant.id: grant for grant in self.having("leased")}
        for token_id in leased.keys() & token_ids:
            leased[token_id].renewed_at = self._clock()
        return [token_id for token_id in token_ids if token_id not in leased]

    def release(self, token_id: str, reason: str, detail: str) -> Grant:
        grant = self.token(token_id)
        if grant.outcome == "leased":
            self._end(grant, str(reason))
        return grant

    def expire_leases(self) -> None:
        limits = self.limits
        for grant in self.having("leased") if self.is_running else ():
            end = min(grant.renewed_at + limits.lease_s, grant.granted_at + limits.group_timeout_s)
            if self._clock() >= end:
                self._end(grant, "expired")

    def extend_leases(self, seconds: float) -> None:
        for grant in self.having("leased"):
            grant.granted_at = min(grant.granted_at + seconds, self._clock())
            grant.renewed_at = min(grant.renewed_at + seconds, self._clock())

    def return_leases(self, detail: str) -> None:
        for grant in self.having("leased"):
            self._end(grant, "returned")

    def take_epoch(self, request_id: str) -> int:
        self.epoch += request_id != self._epoch_request
        self._epoch_request = request_id
        return self.epoch

    def commit(self, epoch: int, token_id: str) -> Grant:
        self._fence(epoch)
        grant = self.token(token_id)
        if grant.outcome == "leased":
            grant.outcome, self._fruitless = "committed", 0
        return grant

    def claim_batch(self, epoch: int, version: int) -> tuple[list[Grant], list[Grant]]:
        self._fence(epoch)
        if not self.digest or version not in range(self.version + 1):
            raise FailedPrecondition("unpublished")
        if version == len(self.batches):
            if not (batch := self._ready_batch()):
                return [], []
            for grant in batch:
                grant.outcome, grant.step = "claimed", version + 1
            self.batches.append(batch)
        return self.batches[version], self._ended_before.get(version + 1, [])

    def publish(self, epoch: int, version: int, digest: str) -> None:
        self._fence(epoch)
        if version != self.version:
            if not version == self.version + 1 == len(self.batches):
                raise FailedPrecondition("out of turn")
            if self.holds:
                raise Aborted("held")
            for grant in self.batches[-1]:
                grant.outcome = "trained"
                del self.outstanding[grant.id]
            for grant in [late for late in self.outstanding.values() if late.deadline < version]:
                self._end(grant, "too_old")
        self.version, self.digest = version, digest
        self._place_holds()

    def release_hold(self, evaluation: Evaluation) -> None:
        key = evaluation.version, evaluation.name
        if key in self.results:
            return
        if key not in {(self.version, name) for name in self.holds}:
            raise NotFound("not held")
        if evaluation.digest != self.digest:
            raise Aborted("another digest")
        self.results[key] = evaluation.reward
        self.holds.remove(evaluation.name)

    def clear_failure(self) -> None:
        self.has_failed, self._fruitless = False, 0

    def accepts(self, limits: Limits) -> bool:
        is_disruptive = (
            limits.groups_per_step != self.limits.groups_per_step
            or limits.max_staleness < self.limits.max_staleness
        )
        return limits.steps >= len(self.batches) and not (is_disruptive and self.outstanding)

    def reopen(self, limits: Limits) -> None:
        self.limits = limits
        for grant in self.outstanding.values():
            grant.granted_at = grant.renewed_at = self._clock()
        self.holds &= limits.evaluations.keys()
        if self.digest:
            self._place_holds()

    def _ready_batch(self) -> list[Grant]:
        size = self.limits.groups_per_step
        batch = sorted(self.having("committed"), key=lambda grant: (grant.deadline, grant.slot))
        batch = batch[:size]
        if len(batch) < size or self.version == self.limits.steps:
            return []
        others = [grant.deadline for grant in self.outstanding.values() if grant not in batch]
        is_feasible = all(
            sum(other <= deadline for other in others) <= (deadline - self.version) * size
            for deadline in others
        )
        return batch if is_feasible or self.limits.on_straggler == "drop" else []

    def _end(self, grant: Grant, outcome: str) -> None:
        if grant.outcome == "leased" and outcome != "returned":
            self._fruitless += 1
            if self._fruitless >= self.limits.max_fruitless_groups and not self.is_finished:
                self.has_failed = True
        if outcome in ("failed", "expired"):
            self._lost_attempts[grant.slot] += 1
            is_spent = self._lost_attempts[grant.slot] >= self.limits.max_attempts
            (self.abandoned if is_spent else self._slots_to_retry).add(grant.slot)
        elif outcome == "returned":
            self._slots_to_retry.add(grant.slot)
        grant.outcome, grant.step = outcome, len(self.batches) + 1
        self._ended_before.setdefault(grant.step, []).append(grant)
        del self.outstanding[grant.id]

    def _place_holds(self) -> None:
        steps = self.limits.steps
        for name, every in self.limits.evaluations.items():
            is_due = self.version == steps or self.version % (every or steps) == 0
            if is_due and (self.version, name) not in self.results:
                self.holds.add(name)

    def _fence(self, epoch: int) -> None:
        if not 0 < epoch == self.epoch:
            raise FailedPrecondition("fenced")
