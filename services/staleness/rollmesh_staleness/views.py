"""The ledger, as its messages show it."""

from collections import Counter

from rollmesh.v1 import generation_pb2
from rollmesh.v1 import staleness_pb2 as pb
from rollmesh_staleness.ledger import Ledger
from rollmesh_staleness.model import Evaluation, State, Token


def token_message(token: Token) -> pb.CapacityToken:
    reason = token.reason.name if token.reason else "UNSPECIFIED"
    return pb.CapacityToken(
        id=token.id,
        slot=token.slot,
        floor=token.floor,
        deadline=token.deadline,
        state=pb.TokenState.Value(f"TOKEN_STATE_{token.state.name}"),
        reason=pb.ReleaseReason.Value(f"RELEASE_REASON_{reason}"),
        detail=token.detail,
        step=token.step,
    )


def evaluation_message(evaluation: Evaluation) -> pb.Evaluation:
    return pb.Evaluation(
        name=evaluation.name,
        weights=generation_pb2.WeightsId(version=evaluation.version, digest=evaluation.digest),
        reward=evaluation.reward,
        sample_count=evaluation.sample_count,
        unscored_count=evaluation.unscored_count,
    )


def run_message(ledger: Ledger) -> pb.RunState:
    run = ledger.run
    phase = pb.RUN_PHASE_RUNNING
    if run.failure:
        phase = pb.RUN_PHASE_FAILED
    elif ledger.is_finished:
        phase = pb.RUN_PHASE_FINISHED
    weights = generation_pb2.WeightsId(version=run.version, digest=run.digest)
    return pb.RunState(
        run_id=run.run_id,
        phase=phase,
        failure=run.failure,
        weights=weights if run.digest else None,
        steps=ledger.limits.steps,
        holds=ledger.holds,
    )


def status_message(ledger: Ledger) -> pb.GetStatusResponse:
    counts = Counter(token.state for token in ledger.outstanding.values())
    return pb.GetStatusResponse(
        run=run_message(ledger),
        leased=counts[State.LEASED],
        committed=counts[State.COMMITTED],
        claimed=counts[State.CLAIMED],
        free=ledger.free(),
        abandoned_slots=ledger.store.abandoned_count(),
        fruitless=ledger.run.fruitless,
        fruitless_cause=ledger.run.fruitless_cause,
        waiting_for=_waiting_for(ledger, counts),
    )


def _waiting_for(ledger: Ledger, counts: Counter[State]) -> str:
    run, needed = ledger.run, ledger.limits.groups_per_step
    if not ledger.is_running:
        return ""
    if not run.digest:
        return "the trainer to load the model"
    if ledger.holds:
        return f"the evaluation {', '.join(ledger.holds)} at step {run.version}"
    if counts[State.CLAIMED] or ledger.next_batch():
        return f"the trainer to take step {run.version + 1}"
    leased = [token for token in ledger.outstanding.values() if token.state is State.LEASED]
    if not leased:
        return "a driver to acquire capacity tokens"
    oldest = min(leased, key=lambda token: (token.deadline, token.slot)).slot
    if counts[State.COMMITTED] >= needed:
        return f"a straggler, slot {oldest}"
    return f"groups: {counts[State.COMMITTED]} of {needed} are in, and slot {oldest} is the oldest"
