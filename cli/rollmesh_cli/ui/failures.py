"""Words for what went wrong in a step or an evaluation, and with a tracker."""

import json
from contextlib import suppress
from pathlib import Path

from rollmesh.runs.jsonl import Record

_CAUSE_CHARACTERS = 200
_TRACKERS = "rollmesh_trainer.monitoring.trackers"


def step_failures(line: Record) -> str:
    """The end of a step's line, about its failed rewards. Empty if none failed."""
    if not (count := line["reward_errors"]):
        return ""
    # A step that an earlier release logged has no cause.
    cause = " ".join((line.get("reward_error") or "").split())
    if len(cause) > _CAUSE_CHARACTERS:
        cause = f"{cause[:_CAUSE_CHARACTERS]}..."
    return f"  {count} failed" + (f": {cause}" if cause else "")


def evaluation_counts(line: Record) -> str:
    """An evaluation's count of samples, and of all that it could not score."""
    facts = [f"{line['sample_count']} samples"]
    if unscored := line["unscored_count"]:
        is_counted = line["reward"] is not None and "reward_floor" in line
        counted = f" and counted as {line['reward_floor']:g}" if is_counted else ""
        facts.append(f"{unscored} unscored{counted}")
    if line["reward_errors"] not in (0, unscored):
        facts.append(f"{line['reward_errors']} failed")
    if dropped := line.get("dropped_rows"):
        facts.append(f"{dropped} row{'s' * (dropped > 1)} dropped as too long")
    return ", ".join(facts)


class TrackerWarnings:
    """Reads the trackers' warnings from the trainer's log, since nothing else shows them."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._offset = log.stat().st_size if log.exists() else 0

    def fresh(self) -> list[str]:
        """The warnings that were logged since the last call."""
        with suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._offset)
            texts = file.read().split(b"\n")[:-1]
            self._offset += sum(len(text) + 1 for text in texts)
            return [message for text in texts if (message := _tracker_warning(text))]
        return []


def _tracker_warning(text: bytes) -> str | None:
    # A library's own output is in the log too, and is not JSON.
    with suppress(ValueError):
        match json.loads(text):
            case {"level": "warning", "logger": str(name), "message": str(message)}:
                return message if name == _TRACKERS else None
    return None
