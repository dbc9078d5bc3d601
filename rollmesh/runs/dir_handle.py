"""Holds a run's folder open, so that a job keeps to it when it is renamed.

Another job may then take the old name. Linux gives an open folder a path of its own under /proc,
which works in any library and any process of the user's. Elsewhere the folder is known by its name.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollmesh.errors import InputError, RunError
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import make_folder

_HELD_PATH = re.compile(r"/proc/\d+/fd/\d+")


@contextmanager
def held(name: Path) -> Iterator[RunDir]:
    """Makes the folder if it is new. Errors from the block call it by its name."""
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
        own_name = str(by_name(folder, name).root)
        error.args = (re.sub(rf"{path}\b", lambda _: own_name, str(error)),)
        raise
    finally:
        os.close(descriptor)


def by_name(folder: RunDir, name: Path) -> RunDir:
    """A held folder as a user knows it: by `name`, unless it has been moved."""
    return RunDir(name if _is_same(folder.root, name) else folder.root.resolve())


def with_names(text: str) -> str:
    """A message, with the present name of each held folder in it."""
    return _HELD_PATH.sub(lambda path: os.path.realpath(path[0]), text)


def _is_same(one: Path, other: Path) -> bool:
    return os.path.exists(one) and os.path.exists(other) and one.samefile(other)
