"""The real ledger and journal behind an unreliable network, checked after every operation."""

import random
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.reliability.simulation.model import Grant, Model
from rollmesh.errors import InputError, StatusError
from rollmesh.utils.atomic_io import PARTIAL
from rollmesh.v1 import generation_pb2
from rollmesh_staleness.ledger.ledger import Ledger
from rollmesh_staleness.ledger.types import Limits, Token
from rollmesh_staleness.storage.sqlite import LedgerStore
from rollmesh_trainer.ingest.journal import Journal

_CRASH_BEFORE_COMMIT = 0.002
_CRASH_BEFORE_REPLY = 0.002
_LOST_REPLY = 0.05


class Violation(Exception):
    pass


def require(condition: object, promise: str) -> None:
    if not condition:
        raise Violation(promise)


class System:
    def __init__(
        self, folder: Path, limits: Limits, rng: random.Random, events: Counter[str]
    ) -> None:
        self.now = 0
        self.is_fault_free = False
        self.model = Model(limits, lambda: self.now)
        # What the journal should hold, and the version of the trainer's checkpoint.
        self.written: dict[str, generation_pb2.Group] = {}
        self.checkpoint = 0
        self._folder = folder
        self._rng = rng
        self._events = events
        self._sent: deque[tuple[str, tuple[Any, ...]]] = deque(maxlen=50)
        self._trained_in: dict[int, int] = {}
        self._open(limits)
        self.journal = Journal(folder / "journal")

    def close(self) -> None:
        self.ledger.store.close()

    def call(self, method: str, *arguments: Any) -> Any:
        """As a client that retries until it has a response. An error is returned as its class."""
        if method != "take_epoch":
            self._sent.append((method, arguments))
        while True:
            draw = 1 if self.is_fault_free else self._rng.random()
            result = _attempt(getattr(self.ledger, method), *arguments)
            if draw < _CRASH_BEFORE_COMMIT:
                self._events["ledger crashes before a commit"] += 1
                self.reopen(self.model.limits)
                continue
            self.ledger.store.commit()
            self._compare(method, arguments, result)
            if draw < _CRASH_BEFORE_COMMIT + _CRASH_BEFORE_REPLY:
                self._events["ledger crashes before a reply"] += 1
                self.reopen(self.model.limits)
            elif draw < _LOST_REPLY:
                self._events["lost replies"] += 1
            else:
                return result

    def deliver_late_duplicate(self) -> None:
        self._events["late duplicates"] += 1
        method, arguments = self._rng.choice(self._sent)
        self.call(method, *arguments)

    def reopen(self, limits: Limits) -> bool:
        """Whether the ledger took these limits. If not, it is opened with the old ones."""
        self.close()
        is_accepted = self._open(limits)
        require(is_accepted == self.model.accepts(limits), f"a resume with {limits} is misjudged")
        if not is_accepted:
            self._open(self.model.limits)
        self.model.reopen(limits if is_accepted else self.model.limits)
        self._check()
        return is_accepted

    def write(self, token_id: str, group: generation_pb2.Group) -> None:
        self.journal.write(token_id, group.SerializeToString())
        self.written[token_id] = group
        require(token_id in self.journal, "a group is not journaled")
        self._check()

    def read(self, token_id: str) -> generation_pb2.Group:
        group = self.journal.read(token_id)
        require(group == self.written[token_id], "the journal gives back another group")
        self._check()
        return group

    def remove(self, token_id: str) -> None:
        grant = self.model.grants[token_id]
        is_replayed = grant.outcome == "trained" and grant.step > self.checkpoint
        is_needed = is_replayed or token_id in self.model.outstanding
        require(not is_needed, "a group is pruned before a checkpoint covers it")
        self.journal.remove(token_id)
        del self.written[token_id]
        self._check()

    def reopen_journal(self) -> None:
        """After a crash in the middle of a write."""
        folder = self._folder / "journal"
        (folder / f".torn{PARTIAL}").write_bytes(self._rng.randbytes(self._rng.randrange(40)))
        self.journal = Journal(folder)
        require(set(self.journal.token_ids) == self.written.keys(), "the journal lost a group")
        on_disk = sum(path.stat().st_size for path in folder.iterdir())
        require(self.journal.total_bytes == on_disk, "the journal's folder has a leftover")
        self._check()

    def check_history(self) -> None:
        """What is too long to compare after each operation."""
        store, model = self.ledger.store, self.model
        for grant in model.grants.values():
            require(
                _comparable(store.token(grant.id)) == _comparable(grant), f"the disk forgot {grant}"
            )
        results = {(result.version, result.name): result.reward for result in store.evaluations()}
        require(results == model.results, "an evaluation is lost, or a later result won")
        require(store.abandoned_count() == len(model.abandoned), "the abandoned slots differ")

    def _open(self, limits: Limits) -> bool:
        store = LedgerStore(self._folder / "ledger.sqlite")
        try:
            self.ledger = Ledger(store, limits, lambda: self.now, "simulated")
        except InputError:
            store.close()
            return False
        store.commit()
        return True

    def _compare(self, method: str, arguments: tuple[Any, ...], result: Any) -> None:
        ids = [[token.id for token in result]] if method == "acquire" else []
        expected = _attempt(getattr(self.model, method), *arguments, *ids)
        if method == "claim_batch" and isinstance(result, tuple):
            self._check_batch(result[0], step=arguments[1] + 1)
        if _comparable(result) != _comparable(expected):
            raise Violation(
                f"{method}{arguments} gave {_comparable(result)}, not {_comparable(expected)}"
            )
        self._events["refusals"] += isinstance(result, type)
        self._check()

    def _check_batch(self, batch: list[Token], step: int) -> None:
        """The promises themselves, in case the ledger and the model break one alike."""
        for token in batch:
            require(self._trained_in.setdefault(token.slot, step) == step, "a slot is doubled")
            if step > self.model.version:
                age = step - 1 - self.model.grants[token.id].floor
                require(age <= self.model.limits.max_staleness, "a group is too old")

    def _check(self) -> None:
        self._events["operations"] += 1
        ledger, model, run = self.ledger, self.model, self.ledger.run
        found = (run.version, run.digest, run.epoch, run.batches_claimed, bool(run.failure))
        found += (set(ledger.holds), ledger.free(), ledger.is_finished)
        expected = (model.version, model.digest, model.epoch, len(model.batches), model.has_failed)
        expected += (model.holds, model.free(), model.is_finished)
        if found != expected:
            raise Violation(f"the run's state is {found}, not {expected}")
        states = {token.id: token.state for token in ledger.outstanding.values()}
        outcomes = {grant.id: grant.outcome for grant in model.outstanding.values()}
        if states != outcomes:
            raise Violation(f"the outstanding capacity tokens are {states}, not {outcomes}")
        slots = {token.slot for token in ledger.outstanding.values()}
        require(len(slots) == len(states), "a slot is granted twice at once")
        for token in ledger.outstanding.values():
            require(token.deadline >= run.version, "a capacity token outlives its deadline")
            require(token.state == "leased" or token.id in self.journal, "a group is lost")


def _attempt(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except StatusError as error:
        return type(error)


def _comparable(result: Any) -> Any:
    """A result of the ledger or of the model, in a form that compares."""
    if isinstance(result, Token | Grant):
        outcome = (
            result.outcome if isinstance(result, Grant) else str(result.reason or result.state)
        )
        return result.slot, result.floor, result.deadline, outcome, result.step, result.id
    if isinstance(result, list):
        return sorted(map(_comparable, result))
    return tuple(map(_comparable, result)) if isinstance(result, tuple) else result
