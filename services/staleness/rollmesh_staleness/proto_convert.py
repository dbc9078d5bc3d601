"""The ledger, as its messages show it."""

import json
from collections.abc import Collection

from rollmesh.v1 import generation_pb2
from rollmesh.v1 import staleness_pb2 as pb
from rollmesh_staleness import diagnosis
from rollmesh_staleness.ledger.ledger import Ledger
from rollmesh_staleness.ledger.types import Evaluation, Reason, State, Token

_STATES = {state: pb.TokenState.Value(f"TOKEN_STATE_{state.name}") for state in State}
_REASONS = {reason: pb.ReleaseReason.Value(f"RELEASE_REASON_{reason.name}") for reason in Reason}


def token_message(token: Token) -> pb.CapacityToken:
    return pb.CapacityToken(
        id=token.id,
        slot=token.slot,
        floor=token.floor,
        deadline=token.deadline,
        state=_STATES[token.state],
        reason=_REASONS[token.reason] if token.reason else pb.RELEASE_REASON_UNSPECIFIED,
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
        reward_errors=evaluation.reward_errors,
        pass_at=dict(json.loads(evaluation.pass_at_json)),
        reward_scored=evaluation.reward_scored,
        reward_floor=evaluation.reward_floor,
        dropped_rows=evaluation.dropped_rows,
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


def status_message(ledger: Ledger, peers: Collection[pb.Peer]) -> pb.GetStatusResponse:
    counts = ledger.counts
    return pb.GetStatusResponse(
        run=run_message(ledger),
        leased=counts[State.LEASED],
        committed=counts[State.COMMITTED],
        claimed=counts[State.CLAIMED],
        free=ledger.free(),
        abandoned_slots=ledger.store.abandoned_count(),
        fruitless=ledger.run.fruitless,
        fruitless_cause=ledger.run.fruitless_cause,
        waiting_for=diagnosis.waiting_for(ledger, peers)[1],
        admission_closed=diagnosis.why_closed(ledger)[1],
        peers=peers,
        evaluations=map(evaluation_message, ledger.store.newest_evaluations()),
    )
