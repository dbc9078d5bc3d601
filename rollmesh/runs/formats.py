"""The version of each stored format."""

from pathlib import Path

from rollmesh.errors import InputError

RUN_FOLDER = 1
LEDGER = 1
JOURNAL = 1
CHECKPOINT = 1


def require_format(path: Path, found: object, known: int) -> None:
    """Raise `InputError` unless a file's format version is the one that this release reads."""
    if found != known:
        is_newer = isinstance(found, int) and found > known
        raise InputError(
            f"{path} has format version {found}, and this release of rollmesh reads version "
            f"{known}; {'upgrade rollmesh' if is_newer else 'it is damaged'}"
        )
