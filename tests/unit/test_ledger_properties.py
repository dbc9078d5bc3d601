"""Any interleaving of drivers, a trainer, the clock and restarts keeps the ledger's promises."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rollmesh_staleness.ledger import Ledger
from rollmesh_staleness.model import Evaluation, Limits, Reason, State
from rollmesh_staleness.store import LedgerStore


class LedgerMachine(RuleBasedStateMachine):
    """It keeps its own books, from the ledger's replies alone."""

    @initialize(
        batch=st.integers(1, 3),
        bound=st.integers(0, 3),
        lookahead=st.integers(0, 3),
        policy=st.sampled_from(["wait", "drop"]),
        concurrent=st.integers(1, 12),
        every=st.sampled_from([None, 1, 3]),
    )
    def start(self, batch, bound, lookahead, policy, concurrent, every):
        self.limits = Limits(
            steps=8,
            groups_per_step=batch,
            max_staleness=bound,
            lookahead=min(lookahead, bound),
            on_straggler=policy,
            max_concurrent_groups=concurrent,
            lease_s=10,
            group_timeout_s=30,
            max_attempts=3,
            max_fruitless_groups=10_000,
            evaluations={"heldout": every},
        )
        self.now, self.names = 0, map(str, itertools.count())
        self.store = LedgerStore(":memory:")
        self.granted_at, self.slot_of, self.committed, self.batches = {}, {}, set(), {}
        self.filtered_slots = set()
        self.restart_ledger()
        self.restart_trainer()

    def leased(self):
        return [t.id for t in self.ledger.outstanding.values() if t.state is State.LEASED]

    @rule()
    def restart_ledger(self):
        self.store.commit()
        self.ledger = Ledger(self.store, self.limits, lambda: self.now, "run")

    @rule()
    def restart_trainer(self):
        self.epoch = self.ledger.take_epoch(next(self.names))
        self.ledger.publish(self.epoch, self.ledger.run.version, next(self.names))
        for version, batch in self.batches.items():
            assert {t.id for t in self.ledger.claim_batch(self.epoch, version)[0]} == set(batch)

    @rule(count=st.integers(1, 12))
    def acquire(self, count):
        request_id = next(self.names)
        tokens = self.ledger.acquire(request_id, count)
        assert len(tokens) <= count and self.ledger.acquire(request_id, count) == tokens
        for token in tokens:
            assert token.slot not in self.filtered_slots
            self.granted_at[token.id], self.slot_of[token.id] = self.ledger.run.version, token.slot

    @precondition(lambda self: self.granted_at)
    @rule(data=st.data())
    def commit_any_even_a_spent_one(self, data):
        self.commit(list(self.granted_at)[data.draw(st.integers(0, len(self.granted_at) - 1))])

    @rule(stragglers=st.integers(0, 3))
    def race_ahead_of_the_oldest(self, stragglers):
        self.acquire(12)
        for token_id in sorted(self.leased(), key=self.slot_of.get)[stragglers:]:
            self.commit(token_id)
        self.claim()
        self.evaluate()
        self.publish()

    def commit(self, token_id):
        if self.ledger.commit(self.epoch, token_id).state is State.COMMITTED:
            self.committed.add(token_id)

    @precondition(lambda self: self.leased())
    @rule(data=st.data(), reason=st.sampled_from([Reason.FILTERED, Reason.FAILED, Reason.RETURNED]))
    def release(self, data, reason):
        leased = sorted(self.leased(), key=self.slot_of.get)
        token = self.ledger.release(leased[data.draw(st.integers(0, len(leased) - 1))], reason, "")
        assert self.ledger.release(token.id, Reason.FAILED, "a retry") == token
        if reason is Reason.FILTERED:
            self.filtered_slots.add(token.slot)

    @rule(seconds=st.integers(1, 12), renews=st.booleans())
    def pass_time(self, seconds, renews):
        self.now += seconds
        self.ledger.renew(self.leased() if renews else [])
        self.ledger.expire_leases()

    @rule()
    def claim(self):
        version = self.ledger.run.version
        if batch := [token.id for token in self.ledger.claim_batch(self.epoch, version)[0]]:
            assert self.batches.setdefault(version, batch) == batch
            assert len(batch) == self.limits.groups_per_step and self.committed.issuperset(batch)

    @rule()
    def publish(self):
        version = self.ledger.run.version
        if version in self.batches and not self.ledger.holds:
            for _retry in range(2):
                self.ledger.publish(self.epoch, version + 1, f"digest {version + 1}")

    @rule()
    def evaluate(self):
        run = self.ledger.run
        for name in self.ledger.holds:
            self.ledger.release_hold(Evaluation(name, run.version, run.digest, 0.0, 1, 0))

    @invariant()
    def no_sample_is_past_the_bound(self):
        for version, batch in self.batches.items():
            assert version - min(map(self.granted_at.get, batch)) <= self.limits.max_staleness

    @invariant()
    def no_slot_is_trained_twice(self):
        trained = [self.slot_of[token] for batch in self.batches.values() for token in batch]
        assert len(trained) == len(set(trained))

    @invariant()
    def capacity_is_never_exceeded(self):
        limits = self.limits
        batches = min(limits.lookahead + 1, limits.steps - self.ledger.run.version)
        assert len(self.ledger.outstanding) <= batches * limits.groups_per_step
        assert len(self.leased()) <= limits.max_concurrent_groups

    @invariant()
    def waiting_throws_nothing_away(self):
        if self.limits.on_straggler == "wait":
            assert all(self.ledger.token(t).reason is not Reason.TOO_OLD for t in self.granted_at)

    def teardown(self):
        """No deadlock: from any state, well-behaved peers finish the run."""
        if not hasattr(self, "ledger"):
            return
        for _ in range(4 * self.limits.steps + 1):
            self.race_ahead_of_the_oldest(stragglers=0)
        assert self.ledger.is_finished and len(self.batches) == self.limits.steps
        self.no_sample_is_past_the_bound()
        self.no_slot_is_trained_twice()
        every = self.limits.evaluations["heldout"] or self.limits.steps
        due = sorted({*range(0, self.limits.steps, every), self.limits.steps})
        assert [result.version for result in self.store.evaluations()] == due
        self.store.close()


TestLedger = LedgerMachine.TestCase
TestLedger.settings = settings(
    max_examples=200, stateful_step_count=50, derandomize=True, deadline=None, database=None
)
