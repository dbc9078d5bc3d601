"""Prometheus helpers. Each service has its own registry, and declares its own metrics."""

import threading
import time
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from rollmesh.errors import InputError
from rollmesh.rpc.addresses import split_address

# From a ledger's commit to an hour-long group.
SECONDS_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600, 3600)


class CallbackCollector(Collector):
    """A collector that calls `make` at each scrape, on the scraper's thread."""

    def __init__(self, registry: CollectorRegistry, make: Callable[[], Iterable[Metric]]) -> None:
        self._make = make
        registry.register(self)

    def collect(self) -> Iterable[Metric]:
        return self._make()


class PhaseTimer(Collector):
    """A counter of seconds by phase. The current phase counts too, so a long wait shows at once."""

    def __init__(
        self, registry: CollectorRegistry, name: str, documentation: str, phases: Iterable[str]
    ) -> None:
        self._name = name
        self._documentation = documentation
        self._seconds = dict.fromkeys(phases, 0.0)
        self._phase = next(iter(self._seconds))
        self._since = time.monotonic()
        self._lock = threading.Lock()
        registry.register(self)

    def enter(self, phase: str) -> None:
        """End the current phase and start this one."""
        with self._lock:
            self._accumulate()
            self._phase = phase

    def collect(self) -> Iterable[Metric]:
        family = CounterMetricFamily(self._name, self._documentation, labels=["phase"])
        with self._lock:
            self._accumulate()
            for phase, seconds in self._seconds.items():
                family.add_metric([phase], seconds)
        return [family]

    def _accumulate(self) -> None:
        now = time.monotonic()
        self._seconds[self._phase] += now - self._since
        self._since = now


def export(registry: CollectorRegistry, listen: str) -> str:
    """Serve /metrics until the process ends, and return the address.

    It has its own thread, so it responds while a model loads.
    """
    ProcessCollector(namespace="rollmesh", registry=registry)
    host, port = split_address(listen)
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot serve metrics on {listen}: {error}") from None
    return f"{host}:{server.server_port}"
