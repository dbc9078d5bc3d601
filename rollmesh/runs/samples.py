"""Finds and words the samples in a run's folder."""

import json
from pathlib import Path
from typing import Any

from rollmesh.runs.folder import RunFolder

# What an audit and a resume read from a line of metrics.jsonl.
METRICS_COLUMNS = {"step": int, "sample_count": int}


def numbered_files(folder: Path) -> dict[int, Path]:
    """The files step-N.jsonl or slot-N.jsonl of a folder, by N and in its order."""
    files = ((path.stem.partition("-")[2], path) for path in folder.glob("*-*.jsonl"))
    return dict(sorted((int(number), path) for number, path in files if number.isdecimal()))


def evaluation_names(folder: RunFolder) -> list[str]:
    return sorted(path.name for path in folder.samples.glob("eval/*/"))


def prompt_text(prompt: Any) -> str:
    """A prompt for people: a string as it is, and a message list with a line for each role."""
    if isinstance(prompt, list) and all(isinstance(m, dict) and "role" in m for m in prompt):
        return "\n".join(f"{m['role']}: {prompt_text(m.get('content') or '')}" for m in prompt)
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
