"""The router's metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from rollmesh_router.fleet import Fleet


class RouterMetrics:
    def __init__(self, registry: CollectorRegistry, fleet: Fleet) -> None:
        workers = Gauge("rollmesh_workers", "Healthy workers", registry=registry)
        workers.set_function(lambda: len(fleet.healthy.value))
        self.lost = Counter(
            "rollmesh_router_lost_requests", "Requests whose worker was lost", registry=registry
        )
