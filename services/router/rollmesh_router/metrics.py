"""The router's metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import CounterMetricFamily, Metric

from rollmesh.telemetry.metrics import CallbackCollector
from rollmesh_router.worker_registry import WorkerRegistry


class RouterMetrics:
    def __init__(self, registry: CollectorRegistry, workers: WorkerRegistry) -> None:
        healthy = Gauge("rollmesh_workers", "Healthy workers", registry=registry)
        healthy.set_function(lambda: len(workers.healthy.value))
        self.lost = Counter(
            "rollmesh_router_lost_requests", "Requests whose worker was lost", registry=registry
        )
        CallbackCollector(registry, lambda: [_known_prefixes(workers)])


def _known_prefixes(workers: WorkerRegistry) -> Metric:
    family = CounterMetricFamily(
        "rollmesh_router_known_prefixes",
        "Requests whose prefix a worker held, by whether they went to such a worker",
        labels=["outcome"],
    )
    family.add_metric(["followed"], workers.followed)
    family.add_metric(["diverted"], workers.diverted)
    return family
