"""One simulated run: drivers, workers, a trainer and an operator act in a random order."""

import itertools
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import xxhash

from benchmarks.reliability.simulation.system import System, require
from rollmesh.errors import FailedPrecondition
from rollmesh.v1 import generation_pb2
from rollmesh_staleness.ledger.types import Evaluation, Limits, Reason, State, Token
from rollmesh_trainer.ingest import journal

_MAX_ACTIONS = 1000


def random_limits(rng: random.Random, steps: int) -> Limits:
    bound = rng.choice([0, 1, 1, 2, 2, 3, 6])
    return Limits(
        steps=steps,
        groups_per_step=rng.randint(1, 4),
        max_staleness=bound,
        lookahead=rng.choice([bound, rng.randint(0, bound)]),
        on_straggler=rng.choice(["wait", "drop"]),
        max_concurrent_groups=rng.randint(1, 16),
        lease_s=rng.randint(5, 20),
        group_timeout_s=rng.randint(10, 60),
        max_attempts=rng.randint(1, 4),
        max_fruitless_groups=rng.choice([2, 6, 1000]),
        evaluations={name: rng.choice([None, 1, 2, 5]) for name in "ab" if rng.random() < 0.5},
    )


def play(seed: str, folder: Path, events: Counter[str]) -> None:
    """Raises `Violation` at the first broken promise."""
    rng = random.Random(seed)
    limits = random_limits(rng, steps=rng.randint(1, 40))
    with closing(System(folder, limits, rng, events)) as system:
        history = _History(system, rng, events)
        history.run_random_actions()
        history.finish()
        system.check_history()
    outcomes = Counter(grant.outcome for grant in system.model.grants.values())
    require(limits.on_straggler == "drop" or not outcomes["too_old"], "waiting threw a group away")
    for outcome in ("trained", "filtered", "failed", "returned", "expired", "too_old"):
        events[f"capacity tokens {outcome}"] += outcomes[outcome]
    events["slots abandoned"] += len(system.model.abandoned)
    events["evaluations"] += len(system.model.results)
    events[f"runs that {limits.on_straggler}"] += 1


class _History:
    def __init__(self, system: System, rng: random.Random, events: Counter[str]) -> None:
        self._system, self._model, self._call = system, system.model, system.call
        self._rng = rng
        self._events = events
        self._names = map(str, itertools.count())
        self._granted = ["forged"]
        # The trainer's memory. Its weights are a hash of all that it has trained on, in order.
        self._epoch, self._version, self._weights = 0, 0, ""
        self._journaled: list[str] = []
        # What outlives it.
        self._saved_weights = ""

    def run_random_actions(self) -> None:
        odds = {
            self._acquire: 15,
            self._journal_a_group: 30,
            self._commit: 30,
            self._step: 20,
            self._evaluate: 8,
            self._renew: 6,
            self._pass_time: 4,
            self._release: 4,
            self._system.deliver_late_duplicate: 4,
            self._call_out_of_turn: 3,
            self._leave_stragglers_behind: 5,
            self._checkpoint: 2,
            self._restart_trainer: 0.7,
            self._resume: 0.5,
        }
        # Each history has its own odds, so that rare states are common in some.
        weights = [weight * self._rng.choice([0.3, 1, 1, 3]) for weight in odds.values()]
        self._acquire()
        self._restart_trainer()
        for action in self._rng.choices(list(odds), weights, k=_MAX_ACTIONS):
            action()
            if not self._model.is_running and self._rng.random() < 0.1:
                if self._rng.random() < 0.3:
                    return
                self._resume()

    def finish(self) -> None:
        """From any state, peers that behave well bring the run to its end."""
        self._system.is_fault_free = True
        self._restart_trainer()
        model = self._model
        for _ in range(20 * (model.limits.steps - model.version + 1)):
            if model.is_finished:
                break
            if model.has_failed:
                self._call("clear_failure")
            self._race_ahead(stragglers=0)
        require(self._system.ledger.is_finished, "the run is stuck")
        self._checkpoint()
        left = [model.grants[token_id] for token_id in self._system.journal.token_ids]
        require(
            all(grant.outcome != "trained" for grant in left), "the journal keeps trained groups"
        )

    def _race_ahead(self, stragglers: int) -> None:
        """All goes well, but for the oldest leases."""
        self._acquire()
        for grant in self._model.having("leased")[stragglers:]:
            self._journal(grant.id)
            self._commit()
        self._evaluate()
        self._step()
        self._step()

    def _leave_stragglers_behind(self) -> None:
        stragglers = self._rng.randint(1, 3)
        for _ in range(self._rng.randint(1, 8)):
            self._race_ahead(stragglers)

    def _acquire(self) -> None:
        tokens = self._call("acquire", next(self._names), self._rng.randint(1, 12))
        self._granted += [token.id for token in tokens]

    def _some_token(self) -> str:
        """Mostly a young lease, so that old ones straggle. At times a spent or a forged one."""
        leased = self._model.having("leased")
        if leased and self._rng.random() < 0.9:
            return leased[int(len(leased) * self._rng.random() ** 0.4)].id
        return self._rng.choice(self._granted[-20:])

    def _journal_a_group(self) -> None:
        self._journal(self._some_token())

    def _journal(self, token_id: str) -> None:
        """The first half of a `Submit`. A second one for the same capacity token waits."""
        token = self._call("token", token_id)
        is_leased = isinstance(token, Token) and token.state is State.LEASED
        if is_leased and token_id not in self._journaled:
            group = generation_pb2.Group(slot=token.slot, label_json=next(self._names))
            self._system.write(token_id, group)
            self._journaled.append(token_id)

    def _commit(self) -> None:
        if self._journaled:
            token_id = self._journaled.pop(self._rng.randrange(len(self._journaled)))
            self._call("commit", self._epoch, token_id)

    def _release(self) -> None:
        reason = self._rng.choice([Reason.FILTERED, Reason.FAILED, Reason.RETURNED])
        self._call("release", self._some_token(), reason, "")

    def _renew(self) -> None:
        recent = self._granted[-20:]
        self._call("renew", [token_id for token_id in recent if self._rng.random() < 0.9])

    def _pass_time(self) -> None:
        if self._rng.random() < 0.1:
            self._events["ledger freezes"] += 1
            self._system.now += (frozen_s := self._rng.randint(1, 100))
            self._call("extend_leases", frozen_s)
        self._system.now += self._rng.randint(1, 6)
        self._call("expire_leases")

    def _evaluate(self) -> None:
        model = self._model
        name = self._rng.choice(sorted(model.holds) or "ab")
        digest = model.digest if self._system.is_fault_free or self._rng.random() < 0.9 else "older"
        result = Evaluation(name, model.version, digest, self._rng.random(), 1, 0)
        self._call("release_hold", result)

    def _step(self) -> None:
        """Either trains on the next batch, or publishes the step that it has taken."""
        if self._version == self._model.version:
            self._train()
        elif self._publish() is None:
            self._events["steps"] += 1

    def _train(self) -> bool:
        batch, _ = self._call("claim_batch", self._epoch, self._version)
        for token in batch:
            group = self._system.read(token.id)
            self._weights = xxhash.xxh64_hexdigest((self._weights + group.label_json).encode())
        self._version += bool(batch)
        return bool(batch)

    def _publish(self) -> object:
        # A replay on a GPU is not bit-identical, so each epoch has digests of its own.
        digest = f"{self._weights}-{self._epoch}"
        return self._call("publish", self._epoch, self._version, digest)

    def _checkpoint(self) -> None:
        system = self._system
        if self._version != self._model.version:
            return
        system.checkpoint, self._saved_weights = self._version, self._weights
        for token_id in list(system.written):
            if not system.is_fault_free and self._rng.random() < 0.01:
                self._restart_trainer()
                return
            if journal.is_spent(self._call("token", token_id).step, system.checkpoint):
                system.remove(token_id)

    def _restart_trainer(self) -> None:
        self._events["trainer crashes"] += 1
        self._journaled.clear()
        self._system.reopen_journal()
        self._epoch = self._call("take_epoch", next(self._names))
        self._version, self._weights = self._system.checkpoint, self._saved_weights
        while self._version < self._model.version:
            require(self._train(), "a published step has no batch")
            self._events["steps replayed"] += 1
        published, _, _ = self._system.ledger.run.digest.partition("-")
        require(self._weights == published, "a replay gives other weights")
        self._publish()

    def _call_out_of_turn(self) -> None:
        """A trainer that has been replaced, or one that has lost count."""
        old, version = self._rng.randrange(self._epoch), self._model.version
        calls = [
            ("commit", old, self._some_token()),
            ("claim_batch", old, version),
            ("publish", old, version + self._rng.randint(0, 1), "of an old trainer"),
            ("claim_batch", self._epoch, -1),
            ("publish", self._epoch, version - 1, "a step back"),
        ]
        result = self._call(*self._rng.choice(calls))
        require(result is FailedPrecondition, "a call out of turn is taken")

    def _resume(self) -> None:
        """Everything dies, and the operator changes some limits, at times ones that must stay."""
        rng, before = self._rng, self._model.limits
        other = random_limits(rng, steps=max(1, self._model.version + rng.randint(-1, 25)))
        changes = {
            name: value
            for name, value in vars(other).items()
            if name != "on_straggler" and rng.random() < (0.9 if name == "steps" else 0.3)
        }
        limits = replace(before, **changes)
        limits = replace(limits, lookahead=min(limits.lookahead, limits.max_staleness))
        self._events["failed runs resumed"] += self._model.has_failed
        self._events["resumes" if self._system.reopen(limits) else "resumes refused"] += 1
        self._call("clear_failure")
        if rng.random() < 0.5:
            self._call("return_leases", "the launcher started again")
        self._restart_trainer()
