"""The JSON-lines files of a run."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from rollmesh.errors import InputError
from rollmesh.generation.groups import episode_rows
from rollmesh.utils.json import json_field, json_object_field
from rollmesh.v1 import generation_pb2 as pb

Record = dict[str, Any]
# Keys that every line must have, and the type of each.
Columns = Mapping[str, type]

# In RecordEvaluation's stream, it marks a line that has the label and metadata of the one before.
SAME_ROW = "same_row"

_FIRST_TAIL_BYTES = 8192


def encode_lines(lines: Iterable[Record]) -> bytes:
    # ASCII, since many readers also split lines at U+2028 and U+0085, which models do sample.
    return "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode()


def read_jsonl(path: Path, columns: Columns | None = None) -> list[Record]:
    """The whole lines of a file, which may be absent or still being written."""
    return list(iter_lines(path, columns))


def iter_lines(path: Path, columns: Columns | None = None) -> Iterator[Record]:
    """Like `read_jsonl`, for a file that may not fit in memory."""
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, start=1):
                if not text.endswith(b"\n"):
                    return
                yield _parse(text[:-1], path, f"line {number}", columns or {})
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_lines_from_step(path: Path, step: int) -> list[Record]:
    """Of a file in the order of its steps. It reads from the end, so its cost does not grow."""
    size = _FIRST_TAIL_BYTES
    while True:
        texts, is_all = _whole_lines(path, size)
        lines: list[Record] = []
        for text in reversed(texts):
            line = _parse(text, path, f"line {len(lines) + 1} from the end", {"step": int})
            if line["step"] < step:
                return lines[::-1]
            lines.append(line)
        if is_all:
            return lines[::-1]
        size *= 4


def _whole_lines(path: Path, last_bytes: int) -> tuple[list[bytes], bool]:
    """Those in the file's last bytes, and whether they are all that it has."""
    try:
        with path.open("rb") as file:
            start = os.fstat(file.fileno()).st_size - last_bytes
            if start > 0:
                file.seek(start)
                file.readline()
            return file.read().split(b"\n")[:-1], start <= 0
    except FileNotFoundError:
        return [], True
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _parse(text: bytes, path: Path, place: str, columns: Columns) -> Record:
    try:
        line = json.loads(text)
        if not (isinstance(line, dict) and line):
            raise ValueError("it is not an object with keys")
        for key, kind in columns.items():
            if not isinstance(line.get(key), kind):
                raise ValueError(f"it has no valid {key}")
    except ValueError as error:
        raise InputError(f"{path}, {place}: damaged: {error}") from None
    return line


def sample_lines(group: pb.Group, **columns: Any) -> list[Record]:
    """A line for each episode of a group, however many rows it has, beginning with `columns`."""
    shared = columns | {
        "prompt": json_field(group.prompt_json, "prompt_json"),
        "label": json_field(group.label_json, "label_json"),
        "metadata": json_object_field(group.metadata_json, "metadata_json"),
        **({"source": group.source} if group.source else {}),
    }
    return [shared | _episode([group.samples[row] for row in rows]) for rows in episode_rows(group)]


def _episode(rows: list[pb.Sample]) -> Record:
    *others, last = rows
    # An evaluation also has the episodes in which the agent never called the model.
    versions = [span.version for row in rows for span in row.version_spans]
    return {
        **_row(last),
        "reward": last.reward if last.HasField("reward") else None,
        "components": dict(sorted(last.components.items())),
        "reward_notes": dict(sorted(last.reward_notes.items())),
        "reward_error": last.reward_error or None,
        "finish_reason": finish_reason_name(last.finish_reason),
        "min_version": min(versions, default=None),
        "max_version": max(versions, default=None),
        **({"limit": last.episode_limit} if last.episode_limit else {}),
        **({"other_rows": [_row(row) for row in others]} if others else {}),
    }


def _row(sample: pb.Sample) -> Record:
    line: Record = {"response": sample.text, "token_ids": list(sample.token_ids)}
    if sample.messages_json:
        line["messages"] = json_field(sample.messages_json, "messages_json")
        line["prompt_message_count"] = sample.prompt_message_count
    return line


def finish_reason_name(reason: pb.FinishReason.ValueType) -> Literal["stop", "length"]:
    return "length" if reason == pb.FINISH_REASON_LENGTH else "stop"
