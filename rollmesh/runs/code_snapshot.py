"""`code/step-N/`: a snapshot of the job's own Python files, as used from that step on."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from rollmesh.utils.atomic_io import atomic_folder

# A launcher sets it to the snapshot's folder, so a service that starts late runs the same code.
CODE_SNAPSHOT_VARIABLE = "ROLLMESH_KEPT_CODE"
_INDEX = "origins.json"


def write_snapshot(snapshot: Path, sources: Mapping[Path, bytes], base_dir: Path) -> None:
    """Write a snapshot of these sources. Its folder is private, since code may hold a key."""
    base_dir, index = base_dir.resolve(), {}
    with atomic_folder(snapshot) as partial:
        # Compose shares a run's folder with its owner's group, who must be able to delete it.
        is_shared = partial.stat().st_mode & 0o2020 == 0o2020
        if not is_shared:
            partial.chmod(0o700)
        for path, source in sources.items():
            is_inside = path.is_relative_to(base_dir)
            name = path.relative_to(base_dir) if is_inside else Path("outside", *path.parts[1:])
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(source)
            index[str(path)] = str(name)
        (partial / _INDEX).write_text(json.dumps(index, indent=2))
        if is_shared:
            # Last, since it ends the group's inheritance.
            partial.chmod(0o770)


def snapshot_files(snapshot: Path) -> dict[Path, Path]:
    """Each file of a snapshot, by the path of its original. Deleted files are left out."""
    index = json.loads((snapshot / _INDEX).read_bytes()) if (snapshot / _INDEX).exists() else {}
    return {
        Path(path): snapshot / name for path, name in index.items() if (snapshot / name).exists()
    }


def active_snapshot_files() -> dict[Path, Path]:
    """The `snapshot_files` that this process must run in place of their originals."""
    snapshot = os.getenv(CODE_SNAPSHOT_VARIABLE)
    return snapshot_files(Path(snapshot)) if snapshot else {}


def is_installed(path: Path) -> bool:
    """Whether the file is a library's. A virtual environment often lies in the job's folder."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
