"""The driver's metrics."""

from prometheus_client import CollectorRegistry, Gauge, Histogram

from rollmesh.telemetry.metrics import SECONDS_BUCKETS


class DriverMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.group_seconds = Histogram(
            "rollmesh_group_duration_seconds",
            "The time from a capacity token's grant until the trainer has its group",
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self.evaluation_seconds = Gauge(
            "rollmesh_evaluation_duration_seconds",
            "The time that the last run of an evaluation took",
            ["evaluation"],
            registry=registry,
        )
