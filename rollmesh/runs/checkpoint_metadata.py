"""checkpoint.json: a checkpoint's format and version, and a checksum of each of its files."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from rollmesh.errors import RunError, first_line
from rollmesh.limits import MIB
from rollmesh.runs import formats

_RECORD = "checkpoint.json"
_READERS = 8


def whole_checkpoints(folder: Path) -> dict[int, Path]:
    """By version, oldest first. A folder has such a name only while it is whole."""
    steps = ((path.name.removeprefix("step-"), path) for path in folder.glob("step-*"))
    return dict(sorted((int(step), path) for step, path in steps if step.isdecimal()))


def seal(checkpoint: Path, version: int) -> None:
    record = {"format": formats.CHECKPOINT, "version": version, "files": _checksums(checkpoint)}
    (checkpoint / _RECORD).write_text(json.dumps(record, indent=2) + "\n")


def verify(checkpoint: Path, version: int) -> None:
    try:
        record = json.loads((checkpoint / _RECORD).read_bytes())
        formats.require_format(checkpoint, record["format"], formats.CHECKPOINT)
        if record["version"] != version:
            raise ValueError(f"{_RECORD} gives the version {record['version']}")
        found = _checksums(checkpoint)
        wrong = [name for name, checksum in record["files"].items() if found.get(name) != checksum]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"the checkpoint {checkpoint} is damaged: {first_line(error)}") from error
    if wrong:
        fault = "is not as it was written" if wrong[0] in found else "is missing"
        raise RunError(f"the checkpoint {checkpoint} is damaged: {wrong[0]} {fault}")


def _checksums(checkpoint: Path) -> dict[str, str]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != _RECORD)
    return checksums(checkpoint, files)


def checksums(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Of some of a folder's files, by their names in it."""
    files = sorted(files)
    names = (str(path.relative_to(folder)) for path in files)
    with ThreadPoolExecutor(_READERS) as readers:
        return dict(zip(names, readers.map(_checksum, files), strict=True))


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(MIB):
            digest.update(chunk)
    return digest.hexdigest()
