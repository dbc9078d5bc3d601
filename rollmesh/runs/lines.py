"""The JSON-lines files of a run."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from rollmesh.errors import InputError
from rollmesh.jsontext import json_field, json_object_field
from rollmesh.v1 import generation_pb2 as pb

Line = dict[str, Any]
# Keys that every line must have, and the type of each.
Columns = Mapping[str, type]


def encode_lines(lines: Iterable[Line]) -> bytes:
    # ASCII, since many readers also split lines at U+2028 and U+0085, which models do sample.
    return "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode()


def read_lines(path: Path, skip: int = 0, columns: Columns | None = None) -> list[Line]:
    """The whole lines of a file, which may be absent or still being written."""
    try:
        *whole, _unfinished = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    lines = []
    for number, text in enumerate(whole[skip:], start=skip + 1):
        try:
            lines.append(json.loads(text))
            if not (isinstance(lines[-1], dict) and lines[-1]):
                raise ValueError("it is not an object with keys")
            for key, kind in (columns or {}).items():
                if not isinstance(lines[-1].get(key), kind):
                    raise ValueError(f"it has no valid {key}")
        except ValueError as error:
            raise InputError(f"{path}, line {number}: damaged: {error}") from None
    return lines


def sample_lines(group: pb.Group, **columns: Any) -> list[Line]:
    """A line for each sample of a group, beginning with `columns`."""
    shared = columns | {
        "prompt": json_field(group.prompt_json, "prompt_json"),
        "label": json_field(group.label_json, "label_json"),
        "metadata": json_object_field(group.metadata_json, "metadata_json"),
    }
    return [
        shared
        | {
            "response": sample.text,
            "token_ids": list(sample.token_ids),
            "reward": sample.reward if sample.HasField("reward") else None,
            "components": dict(sorted(sample.components.items())),
            "reward_notes": dict(sorted(sample.reward_notes.items())),
            "reward_error": sample.reward_error or None,
            "finish_reason": finish_reason_name(sample.finish_reason),
            "min_version": min(span.version for span in sample.version_spans),
            "max_version": max(span.version for span in sample.version_spans),
        }
        for sample in group.samples
    ]


def finish_reason_name(reason: pb.FinishReason.ValueType) -> Literal["stop", "length"]:
    return "length" if reason == pb.FINISH_REASON_LENGTH else "stop"
