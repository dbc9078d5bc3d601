"""Writes metrics, samples and evaluations, each once however often a step is tried."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rollmesh.generation.groups import episode_rows
from rollmesh.runs.jsonl import Record, encode_lines, read_jsonl, sample_lines
from rollmesh.runs.large_values import set_aside, with_values
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import append, sync, write_atomically
from rollmesh.v1 import generation_pb2, staleness_pb2
from rollmesh_trainer.algorithms.advantages import is_flat
from rollmesh_trainer.monitoring.source_metrics import metrics_by_source
from rollmesh_trainer.step import StepMetrics

_ID_BYTES = 4
_CAUSE_CHARACTERS = 500
_EVALUATION_DETAILS = ("reward_scored", "reward_floor", "dropped_rows")


class RunLogger:
    def __init__(self, folder: RunDir) -> None:
        self._folder = folder

    def log_dropped(self, group: generation_pb2.Group, step: int, cause: str) -> None:
        path = self._folder.dropped_samples(group.slot)
        write_atomically(path, encode_lines(self._lines(group, path, step, dropped=cause)))

    def log_step(
        self,
        step: int,
        groups: Sequence[generation_pb2.Group],
        advantages: Sequence[Sequence[float | None]],
        dropped_slots: Iterable[int],
        figures: StepMetrics,
        *,
        learning_rate: float,
        seconds: float,
        training: Sequence[tuple[float, float]],
    ) -> Record:
        """`training` has the spans of Unix time in which the step was computed."""
        path, trained = self._folder.trained_samples(step), []
        for group, group_advantages in zip(groups, advantages, strict=True):
            lines = self._lines(group, path, step)
            for line, rows in zip(lines, episode_rows(group), strict=True):
                line["advantage"] = group_advantages[rows[-1]]
            trained.append(lines)
            # A crash can fall between dropping a group and releasing its capacity token.
            if (stale := self._folder.dropped_samples(group.slot)).exists():
                stale.unlink()
                sync(stale.parent)
        samples = [line for lines in trained for line in lines]
        write_atomically(path, encode_lines(samples))

        dropped = [read_jsonl(self._folder.dropped_samples(slot)) for slot in dropped_slots]
        unfiltered = trained + [lines for lines in dropped if lines]
        lengths = [
            sum(sum(group.samples[row].loss_mask) for row in rows)
            for group in groups
            for rows in episode_rows(group)
        ]
        ids = [len(s.supports.ids) // _ID_BYTES for group in groups for s in group.samples]
        ages = sample_ages(step, groups)
        metrics = {
            "step": step,
            **_before_filtering(unfiltered),
            **metrics_by_source(unfiltered),
            "reward_trained": _mean(_rewards(samples)),
            **asdict(figures),
            "lr": learning_rate,
            "staleness_max": max(ages),
            "staleness_mean": _mean(ages),
            "sample_count": len(samples),
            "response_tokens": sum(lengths),
            "response_length": _mean(lengths),
            "support_size": sum(ids) / sum(lengths) if any(ids) else None,
            "dropped_groups": len(dropped),
            "step_seconds": round(seconds, 4),
            "time": time.time(),
        }
        timeline = {
            "step": step,
            "training": [[round(time, 3) for time in span] for span in training],
            "groups": [_timing(group) for group in groups if group.HasField("timing")],
        }
        append(self._folder.timeline, encode_lines([timeline]))
        append(self._folder.metrics, encode_lines([metrics]))
        return metrics

    def log_evaluations(self, evaluations: Iterable[staleness_pb2.Evaluation]) -> list[Record]:
        lines = [
            {
                "name": evaluation.name,
                "step": evaluation.weights.version,
                "reward": evaluation.reward if evaluation.HasField("reward") else None,
                "sample_count": evaluation.sample_count,
                "unscored_count": evaluation.unscored_count,
                "reward_errors": evaluation.reward_errors,
                **{
                    field.name: value
                    for field, value in evaluation.ListFields()
                    if field.name in _EVALUATION_DETAILS
                },
                **{f"pass@{k}": share for k, share in sorted(evaluation.pass_at.items())},
            }
            for evaluation in evaluations
        ]
        if lines or self._folder.evals.exists():
            write_atomically(self._folder.evals, encode_lines(lines))
        return lines

    def _lines(
        self, group: generation_pb2.Group, path: Path, step: int, **more: Any
    ) -> list[Record]:
        lines = sample_lines(group, step=step, slot=group.slot, **more)
        values = set_aside(lines[0], self._folder, path)
        return [with_values(line, values) for line in lines]


def sample_ages(step: int, groups: Sequence[generation_pb2.Group]) -> list[int]:
    """For each sample, the steps between its oldest token and the weights that trained on it."""
    return [
        step - 1 - min(span.version for row in rows for span in group.samples[row].version_spans)
        for group in groups
        for rows in episode_rows(group)
    ]


def _timing(group: generation_pb2.Group) -> Record:
    timing = group.timing
    times = {"started": timing.started, "sampled": timing.sampled, "scored": timing.scored}
    rounded = {name: round(time, 3) for name, time in times.items()}
    return {"slot": group.slot, "worker": timing.worker, **rounded}


def _before_filtering(groups: Sequence[Sequence[Record]]) -> Record:
    samples = [line for lines in groups for line in lines]
    rewards = _rewards(samples)
    errors = Counter(line["reward_error"] for line in samples if line["reward_error"])
    components = defaultdict(list)
    for line in samples:
        for name, value in line["components"].items():
            components[name].append(value)
    return {
        "reward": _mean(rewards),
        "reward_std": statistics.pstdev(rewards) if rewards else None,
        **{f"reward/{name}": _mean(values) for name, values in sorted(components.items())},
        "flat_fraction": _mean([is_flat(_rewards(lines)) for lines in groups]),
        "truncated_fraction": _mean([line["finish_reason"] == "length" for line in samples]),
        "unscored_fraction": _mean([line["reward"] is None for line in samples]),
        "reward_errors": errors.total(),
        "reward_error": errors.most_common(1)[0][0][:_CAUSE_CHARACTERS] if errors else None,
    }


def _rewards(samples: Iterable[Record]) -> list[float]:
    return [line["reward"] for line in samples if line["reward"] is not None]


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
