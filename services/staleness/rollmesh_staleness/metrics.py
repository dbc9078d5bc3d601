"""The staleness service's metrics, which are all read from the ledger."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rollmesh.v1 import staleness_pb2 as pb
from rollmesh_staleness import diagnosis
from rollmesh_staleness.ledger.ledger import Ledger
from rollmesh_staleness.ledger.types import OUTSTANDING, Reason, State


def ledger_metrics(ledger: Ledger, peers: Collection[pb.Peer]) -> Iterator[Metric]:
    """The metrics of the ledger's current state."""
    counts, run = ledger.counts, ledger.run
    yield _gauges(
        "rollmesh_capacity_tokens",
        "Capacity tokens, by state",
        "state",
        {"free": ledger.free(), **{state.value: counts[state] for state in OUTSTANDING}},
    )
    ended = CounterMetricFamily(
        "rollmesh_capacity_tokens_ended", "Capacity tokens that have ended", labels=["outcome"]
    )
    for outcome in (State.TRAINED, State.EXPIRED, *Reason):
        ended.add_metric([outcome.value], ledger.ended_counts[outcome])
    yield ended

    yield _gauges(
        "rollmesh_admission_closed",
        "1 for the reason why no capacity token is free",
        "reason",
        _one_hot(diagnosis.ClosedReason, diagnosis.why_admission_closed(ledger)[0]),
    )
    yield _gauges(
        "rollmesh_waiting_for",
        "1 for what the next step waits for",
        "cause",
        _one_hot(diagnosis.WaitCause, diagnosis.waiting_for(ledger, peers)[0]),
    )
    phase = "failed" if run.failure else "finished" if ledger.is_finished else "running"
    yield _gauges(
        "rollmesh_run_phase",
        "1 for the run's phase",
        "phase",
        _one_hot(("running", "finished", "failed"), phase),
    )
    evaluations = ledger.store.newest_evaluations()
    yield _gauges(
        "rollmesh_evaluation_reward",
        "The newest mean reward of each evaluation",
        "evaluation",
        {result.name: result.reward for result in evaluations if result.reward is not None},
    )
    yield GaugeMetricFamily("rollmesh_published_version", "Steps taken", run.version)
    yield GaugeMetricFamily("rollmesh_final_version", "Steps in the run", ledger.limits.steps)
    yield GaugeMetricFamily(
        "rollmesh_abandoned_slots", "Prompts that were given up", ledger.store.abandoned_count()
    )
    yield GaugeMetricFamily(
        "rollmesh_fruitless_groups", "Groups in a row that ended without a commit", run.fruitless
    )


def _one_hot(names: Iterable[str], current: str | None) -> dict[str, float]:
    return {str(name): name == current for name in names}


def _gauges(name: str, documentation: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, documentation, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
