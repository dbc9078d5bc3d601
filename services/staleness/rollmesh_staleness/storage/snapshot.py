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
# It has the salts, which change whenever the log starts over.
_LOG_HEADER_BYTES = 32


@contextmanager
def snapshot(path: Path) -> Iterator[LedgerStore]:
    """A private copy, since even a read-only connection writes beside a file in WAL mode."""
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


def log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _copy_undisturbed(path: Path, copy: Path) -> bool:
    """Any page that changes while the file is copied is in the log, unless that started over."""
    before = _generation(path)
    shutil.copyfile(path, copy)
    log_of(copy).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.copyfile(log_of(path), log_of(copy))
    return _generation(path) == before


def _generation(path: Path) -> bytes | int:
    with suppress(FileNotFoundError), log_of(path).open("rb") as log:
        if header := log.read(_LOG_HEADER_BYTES):
            return header
    return path.stat().st_mtime_ns
