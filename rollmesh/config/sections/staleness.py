"""The keys of `[staleness]`."""

from typing import Literal

from rollmesh.config.types import Count, Natural
from rollmesh.generation.settings import Frozen, Seconds


class StalenessSection(Frozen):
    max_staleness: Natural = 4
    lookahead: Natural | None = None
    on_straggler: Literal["wait", "drop"] = "wait"
    max_concurrent_groups: Count | None = None
    lease_s: Seconds = 20.0
    group_timeout_s: Seconds = 3600.0
    max_attempts: Count = 3
    max_fruitless_groups: Count | None = None
