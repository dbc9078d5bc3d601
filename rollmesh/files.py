"""Writes that a crash leaves either whole or absent."""

import fcntl
import itertools
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollmesh.errors import InputError

log = logging.getLogger(__name__)

PARTIAL = ".partial"


def write_atomically(path: Path, *pieces: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


@contextmanager
def folder_written_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once the block has filled it."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    replaced = path.with_name(f".{path.name}.old{PARTIAL}")
    for leftover in (partial, replaced):
        remove_folder(leftover)
    partial.mkdir(parents=True)
    try:
        yield partial
        for entry in (*partial.rglob("*"), partial):
            if entry.is_file():
                # safetensors makes its files private, whatever the umask.
                entry.chmod(partial.stat().st_mode & 0o666)
            sync(entry)
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        sync(path.parent)
    finally:
        remove_folder(partial)
    remove_folder(replaced)


def remove_folder(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def exclusive_lock(path: Path, when_taken: str, patience_s: float = 0) -> Iterator[None]:
    """The kernel releases it however its holder dies."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise InputError(f"cannot write in {path.parent}: {error.strerror}") from None
    with file:
        deadline = time.monotonic() + patience_s
        for attempt in itertools.count():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise InputError(when_taken) from None
            if attempt % 60 == 0:
                log.warning("%s; waiting for it to stop", when_taken)
            time.sleep(1)
        yield
