"""Diagnoses what the run is waiting for. Each cause has a metric label and a description."""

from collections.abc import Collection
from enum import StrEnum

from rollmesh.v1 import staleness_pb2 as pb
from rollmesh_staleness.ledger import rules
from rollmesh_staleness.ledger.ledger import Ledger
from rollmesh_staleness.ledger.types import State


class WaitCause(StrEnum):
    """What the next step waits for."""

    TRAINER_ABSENT = "trainer_absent"
    WORKERS_ABSENT = "workers_absent"
    EVALUATION = "evaluation"
    TRAINER = "trainer"
    DRIVER = "driver"
    STRAGGLER = "straggler"
    GROUPS = "groups"


class ClosedReason(StrEnum):
    """Why no capacity token is free."""

    NOT_RUNNING = "not_running"
    LAST_STEPS = "last_steps"
    LOOKAHEAD = "lookahead"
    CONCURRENCY = "concurrency"


def waiting_for(ledger: Ledger, peers: Collection[pb.Peer]) -> tuple[WaitCause | None, str]:
    """What the next step waits for, and its description. None once the run is over."""
    run, needed, counts = ledger.run, ledger.limits.groups_per_step, ledger.counts
    roles = {peer.role for peer in peers}
    if not ledger.is_running:
        return None, ""
    if not run.digest:
        return WaitCause.TRAINER_ABSENT, "the trainer to load the model"
    if pb.ROLE_TRAINER not in roles:
        return WaitCause.TRAINER_ABSENT, "the trainer, which is not connected"
    if not ledger.holds and (counts[State.CLAIMED] or ledger.next_batch()):
        return WaitCause.TRAINER, f"the trainer to take step {run.version + 1}"
    if pb.ROLE_ROLLOUT not in roles:
        return WaitCause.WORKERS_ABSENT, "a rollout worker, as none is ready"
    if ledger.holds:
        evaluation = f"the evaluation {', '.join(ledger.holds)} at step {run.version}"
        if pb.ROLE_DRIVER not in roles:
            return WaitCause.DRIVER, f"a driver to run {evaluation}"
        return WaitCause.EVALUATION, evaluation
    if not counts[State.LEASED]:
        return WaitCause.DRIVER, "a driver to acquire capacity tokens"
    leased = (token for token in ledger.outstanding.values() if token.state is State.LEASED)
    oldest = min(leased, key=rules.deadline_order).slot
    if (ready := counts[State.COMMITTED]) >= needed:
        return WaitCause.STRAGGLER, f"a straggler, slot {oldest}"
    return WaitCause.GROUPS, f"groups: {ready} of {needed} are in, and slot {oldest} is the oldest"


def why_admission_closed(ledger: Ledger) -> tuple[ClosedReason | None, str]:
    """Why no capacity token is free, if none is. Of two limits, it names the longer-lasting."""
    limits, outstanding = ledger.limits, len(ledger.outstanding)
    if ledger.free():
        return None, ""
    if not (ledger.is_running and ledger.run.digest):
        return ClosedReason.NOT_RUNNING, "the run has not begun, or is over"
    if outstanding >= (limits.steps - ledger.run.version) * limits.groups_per_step:
        return ClosedReason.LAST_STEPS, "the remaining steps need no more groups"
    if outstanding >= (limits.lookahead + 1) * limits.groups_per_step:
        return ClosedReason.LOOKAHEAD, "sampling is as far ahead as staleness.lookahead allows"
    return ClosedReason.CONCURRENCY, "staleness.max_concurrent_groups are being generated"
