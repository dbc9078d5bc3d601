"""Labels and metadata that are too large to repeat on each sample, and have a file instead.

A sample's line names such files under `stored_in`, by their paths from its own file's folder.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from rollmesh.errors import InputError
from rollmesh.runs.jsonl import Record
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import write_atomically

FIELDS = ("label", "metadata")
STORED_IN = "stored_in"
MAX_INLINE_BYTES = 16 * 1024

# `rollmesh score` reads anyone's lines, which must not name just any file.
_PATH = re.compile(r"(\.\./){0,2}large/[0-9a-f]{32}\.json")


def set_aside(line: Record, folder: RunDir, samples_file: Path) -> Record:
    """The line's label and metadata as its file will have them, once the large ones are stored."""
    kept, stored_in = {}, {}
    for field in filter(line.__contains__, FIELDS):
        data = json.dumps(line[field]).encode()
        if len(data) <= MAX_INLINE_BYTES:
            kept[field] = line[field]
            continue
        path = folder.samples / "large" / f"{xxhash.xxh3_128_hexdigest(data)}.json"
        if not (path.exists() and path.stat().st_size == len(data)):
            write_atomically(path, data)
        stored_in[field] = os.path.relpath(path, samples_file.parent)
        if field == "metadata" and isinstance(line[field], dict):
            kept[field] = _small_entries(line[field])
    return kept | ({STORED_IN: stored_in} if stored_in else {})


def with_values(line: Record, values: Record) -> Record:
    """The line with what `set_aside` returned in place of its own label and metadata."""
    return {k: v for k, v in line.items() if k in values or k not in (*FIELDS, STORED_IN)} | values


def _small_entries(metadata: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: len(json.dumps({key: value})) for key, value in metadata.items()}
    room, small = MAX_INLINE_BYTES, set()
    for key in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[key]) >= 0:
            small.add(key)
    return {key: value for key, value in metadata.items() if key in small}


class LargeValues:
    """Reads them back. The samples of a group are adjacent, and share one copy."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Path, Any]] = {}

    def whole(self, line: Record, samples_file: Path) -> Record:
        """The line as if nothing had been set aside."""
        values = {field: self._read(field, path) for field, path in stored(line, samples_file)}
        return {k: v for k, v in line.items() if k != STORED_IN} | values if values else line

    def _read(self, field: str, path: Path) -> Any:
        if field not in self._last or self._last[field][0] != path:
            self._last[field] = path, json.loads(read_stored(path))
        return self._last[field][1]


def stored(line: Record, samples_file: Path) -> Iterator[tuple[str, Path]]:
    """Each field that was set aside, with its file."""
    names = line.get(STORED_IN)
    for field in FIELDS if isinstance(names, dict) else ():
        if _PATH.fullmatch(name := str(line[STORED_IN].get(field))):
            yield field, (samples_file.resolve().parent / name).resolve()


def read_stored(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {path}, which has a sample's large label or metadata: {error.strerror}. "
            "To move samples out of a run's folder, use `rollmesh samples DIR --json`"
        ) from None
    if xxhash.xxh3_128_hexdigest(data) != path.stem:
        raise InputError(f"{path} is damaged: it is not what was written")
    return data
