"""Metrics of reward calls. The functions are those that the operator listed, so they are few."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from rollmesh.telemetry.metrics import SECONDS_BUCKETS


class RewardMetrics:
    """The count and the duration of reward calls, by function."""

    def __init__(self, registry: CollectorRegistry | None) -> None:
        self.calls = Counter(
            "rollmesh_reward_calls",
            "Calls of a reward function, retries included",
            ["function", "outcome"],
            registry=registry,
        )
        self.seconds = Histogram(
            "rollmesh_reward_duration_seconds",
            "The time of a reward call, without its time in the queue",
            ["function"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )

    def expect(self, function: str) -> None:
        """Start its counters at 0, or `rate` would miss the first failures."""
        for outcome in ("ok", "error", "timeout"):
            self.calls.labels(function, outcome)
