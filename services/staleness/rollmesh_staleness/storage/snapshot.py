"""Reads a ledger's file without changing it, whether its service is live, stopped or dead."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rollmesh.errors import InputError, RunError
from rollmesh_staleness.storage.sqlite import DamagedLedger, LedgerStore

_ATTEMPTS = 100
# It has the salts, which change whenever the WAL is reset.
_WAL_HEADER_BYTES = 32


@contextmanager
def snapshot(path: Path) -> Iterator[LedgerStore]:
    """Open a temporary copy, since even a read-only connection writes beside a file in WAL mode."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / path.name
        try:
            if not any(_copy_undisturbed(path, copy) for _ in range(_ATTEMPTS)):
                raise RunError(f"{path} changes faster than it can be read")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error}") from None
        with closing(LedgerStore(copy, shown_as=path)) as store:
            try:
                yield store
            except sqlite3.DatabaseError as error:
                raise DamagedLedger(path, error) from None


def wal_path(path: Path) -> Path:
    """The path of a database's write-ahead log."""
    return path.with_name(f"{path.name}-wal")


def _copy_undisturbed(path: Path, copy: Path) -> bool:
    """Copy the file and its WAL, and return whether the two copies are consistent.

    Any page that changes during the copy is in the WAL, unless the WAL was reset meanwhile.
    """
    before = _generation(path)
    shutil.copyfile(path, copy)
    wal_path(copy).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.copyfile(wal_path(path), wal_path(copy))
    return _generation(path) == before


def _generation(path: Path) -> bytes | int:
    with suppress(FileNotFoundError), wal_path(path).open("rb") as wal:
        if header := wal.read(_WAL_HEADER_BYTES):
            return header
    return path.stat().st_mtime_ns
