"""The simulation finds nothing wrong with the ledger and the journal, and finds planted bugs."""

import logging
from dataclasses import replace

import pytest

from benchmarks.reliability.simulation.__main__ import simulate
from benchmarks.reliability.simulation.system import Violation
from rollmesh_staleness.ledger import rules
from rollmesh_staleness.ledger.ledger import Ledger
from rollmesh_staleness.storage.sqlite import LedgerStore
from rollmesh_trainer.ingest import journal
from rollmesh_trainer.ingest.journal import Journal


@pytest.fixture(autouse=True)
def no_logs():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def test_every_kind_of_event_happens_and_no_promise_is_broken():
    events = simulate(seed=1, operations=50_000)
    assert len(events) == 23 and min(events.values()) > 0, events


def test_a_seed_repeats():
    assert simulate(seed=3, operations=1) == simulate(seed=3, operations=1)


def nothing(real):
    return lambda *_: None


def with_limits(**changes):
    return lambda real: lambda limits, *rest: real(replace(limits, **changes), *rest)


BUGS = {
    "no straggler is waited for": (rules, "choose_batch", with_limits(on_straggler="drop")),
    "every straggler is waited for": (rules, "choose_batch", with_limits(on_straggler="wait")),
    "the window has no end": (rules, "free_tokens", with_limits(lookahead=99)),
    "the last steps are overfilled": (rules, "free_tokens", with_limits(steps=999)),
    "the last version is not held": (rules, "due_evaluations", with_limits(steps=999)),
    "an old trainer is heard": (Ledger, "_require_epoch", nothing),
    "any resume is taken": (Ledger, "_require_resumable", nothing),
    "leases never expire": (Ledger, "expire_leases", nothing),
    "a retry is granted anew": (LedgerStore, "tokens_of_request", lambda real: lambda *_: []),
    "a failed slot is skipped": (LedgerStore, "retry_slot", nothing),
    "a version is held twice": (LedgerStore, "evaluated", lambda real: lambda *_: set()),
    "nothing is durable": (LedgerStore, "commit", nothing),
    "a group is not journaled": (Journal, "write", nothing),
    "a group is pruned too early": (journal, "is_spent", lambda real: lambda s, c: real(s, c + 1)),
    "a pruned group stays": (Journal, "remove", nothing),
    "a second group does not replace an uncommitted one": (
        Journal,
        "write",
        lambda real: lambda self, name, data: name in self or real(self, name, data),
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, monkeypatch):
    owner, name, plant = BUGS[bug]
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    with pytest.raises(Violation) as found:
        simulate(seed=1, operations=50_000)
    assert "--seed 1 --first" in found.value.__notes__[0]
