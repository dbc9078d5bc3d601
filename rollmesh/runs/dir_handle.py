"""Pins a run's folder by a file descriptor, so that a job stays with it if it is renamed.

Another job may then take the old name. Linux gives an open folder a path under /proc, which works
in any library and in any process of the same user. Elsewhere the folder's name is used.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollmesh.errors import InputError, RunError
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import make_folder

_FD_PATH = re.compile(r"/proc/\d+/fd/\d+")


@contextmanager
def pin_run_dir(name: Path) -> Iterator[RunDir]:
    """Yield the pinned folder, which is created if need be. Errors from the block show its name."""
    try:
        make_folder(name)
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"cannot write in {name}: {error.strerror}") from None
    path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    folder = RunDir(path if _is_same(path, name) else name)
    try:
        yield folder
    except (InputError, RunError) as error:
        own_name = str(display_dir(folder, name).root)
        error.args = (re.sub(rf"{path}\b", lambda _: own_name, str(error)),)
        raise
    finally:
        os.close(descriptor)


def display_dir(folder: RunDir, name: Path) -> RunDir:
    """A pinned folder under the name to show the user: `name`, or its new one if it was moved."""
    return RunDir(name if _is_same(folder.root, name) else folder.root.resolve())


def resolve_fd_paths(text: str) -> str:
    """Replace the /proc path of each pinned folder in a message by the folder's current name."""
    return _FD_PATH.sub(lambda path: os.path.realpath(path[0]), text)


def _is_same(one: Path, other: Path) -> bool:
    return os.path.exists(one) and os.path.exists(other) and one.samefile(other)
