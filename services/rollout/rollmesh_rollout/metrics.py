"""A rollout worker's metrics. They come from around the engine, so every engine has them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollmesh.telemetry.metrics import SECONDS_BUCKETS, PhaseTimer


class GroupStage(StrEnum):
    """What a group in the worker is waiting for."""

    # Until the worker has weights that are new enough.
    WEIGHTS = "weights"
    # Until the engine has sampled its first token.
    QUEUED = "queued"
    SAMPLING = "sampling"
    SCORING = "scoring"
    SUBMITTING = "submitting"


class WorkerMetrics:
    """The worker's Prometheus metrics."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.tokens = Counter("rollmesh_sampled_tokens", "Tokens sampled", registry=registry)
        self.version_lag = Gauge(
            "rollmesh_worker_version_lag",
            "The published version less the one that the worker serves",
            registry=registry,
        )
        self._sync_seconds = Histogram(
            "rollmesh_weight_sync_duration_seconds",
            "The time to fetch, verify and load a version",
            ["transport"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self._sync_bytes = Counter(
            "rollmesh_weight_sync_bytes",
            "Bytes of weights fetched",
            ["transport"],
            registry=registry,
        )
        self._clock = PhaseTimer(
            registry,
            "rollmesh_worker_seconds",
            "Time in which the engine had work, and had none",
            ("idle", "sampling"),
        )
        self._groups = dict.fromkeys(GroupStage, 0)
        groups = Gauge(
            "rollmesh_worker_groups", "Groups in the worker, by stage", ["stage"], registry=registry
        )
        for stage in GroupStage:
            groups.labels(stage).set_function(partial(self._groups.__getitem__, stage))

    def observe_weight_sync(self, transport: str, size: int, seconds: float) -> None:
        self._sync_bytes.labels(transport).inc(size)
        self._sync_seconds.labels(transport).observe(seconds)

    @contextmanager
    def track_group(self) -> Iterator[Callable[[GroupStage], None]]:
        """Count a group while the block runs. Yields the function that moves it to a stage."""
        current: GroupStage | None = None

        def enter(stage: GroupStage | None) -> None:
            nonlocal current
            if stage == current:
                return
            if current:
                self._groups[current] -= 1
            if stage:
                self._groups[stage] += 1
            current = stage
            is_busy = self._groups[GroupStage.QUEUED] or self._groups[GroupStage.SAMPLING]
            self._clock.enter("sampling" if is_busy else "idle")

        try:
            yield enter
        finally:
            enter(None)
