"""A step's figures for each of the data's sources, under keys such as `source/NAME/reward`."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from rollmesh.runs.jsonl import Record
from rollmesh_trainer.algorithms.advantages import is_flat

_PREFIX = "source/"
_METRICS = {
    "reward": ("rollmesh_source_reward_mean", "A source's mean reward, before filtering"),
    "groups": ("rollmesh_source_groups", "A source's groups in the step, before filtering"),
    "flat_fraction": ("rollmesh_source_flat_groups_ratio", "Its groups with equal rewards"),
    "truncated_fraction": ("rollmesh_source_truncated_samples_ratio", "Its cut-off answers"),
}
# A user's own client names its sources, and may never stop making new ones.
_MAX_SOURCES = 256


def metrics_by_source(groups: Sequence[Sequence[Record]]) -> Record:
    """From each group's sample lines. A source with no group in the step has no keys."""
    by_source = defaultdict(list)
    for lines in groups:
        if source := lines[0].get("source"):
            by_source[source].append(lines)
    return {
        f"{_PREFIX}{source}/{key}": value
        for source in sorted(by_source)[:_MAX_SOURCES]
        for key, value in _figures(by_source[source]).items()
    }


class SourceGauges:
    """Each source's figures from the last step that it was in."""

    def __init__(self) -> None:
        self._figures: Record = {}

    def record_step(self, line: Record) -> None:
        absent = {key: 0 for key in self._figures if key.endswith("/groups")}
        figures = self._figures | absent | {k: v for k, v in line.items() if k.startswith(_PREFIX)}
        # Replaced whole, since another thread reads it.
        self._figures = dict(list(figures.items())[: _MAX_SOURCES * len(_METRICS)])

    def collect(self) -> Iterator[Metric]:
        gauges = {
            key: GaugeMetricFamily(name, meaning, labels=["source"])
            for key, (name, meaning) in _METRICS.items()
        }
        for name, value in self._figures.items():
            source, _, key = name.removeprefix(_PREFIX).rpartition("/")
            if value is not None:
                gauges[key].add_metric([source], value)
        yield from gauges.values()


def _figures(groups: Sequence[Sequence[Record]]) -> Record:
    scored = [[line["reward"] for line in lines if line["reward"] is not None] for lines in groups]
    rewards = [reward for group in scored for reward in group]
    cut_off = [line["finish_reason"] == "length" for lines in groups for line in lines]
    return {
        "reward": statistics.fmean(rewards) if rewards else None,
        "groups": len(groups),
        "flat_fraction": statistics.fmean(map(is_flat, scored)),
        "truncated_fraction": statistics.fmean(cut_off),
    }
