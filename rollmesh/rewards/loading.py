"""Finds the function behind a reward's name. It runs users' code, in a reward process."""

import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmesh.errors import InputError, first_line
from rollmesh.rewards.builtin import BUILT_INS, JUDGE
from rollmesh.rewards.slime_types import provide_slime_types
from rollmesh.rewards.sources import PinnedSources


def load_function(
    name: str, style: str, base_dir: Path, sources: PinnedSources
) -> Callable[..., Any]:
    if name in BUILT_INS:
        return BUILT_INS[name]
    location, attribute = _split_name(name, style)
    if style == "slime":
        provide_slime_types()
    try:
        if location.endswith(".py"):
            module = _import_file(base_dir / os.path.expanduser(location), sources)
        else:
            sources.add_folder(base_dir)
            module = importlib.import_module(location)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {location}: {describe_failure(error)}") from error

    function = getattr(module, attribute, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise InputError(
            f"{location} has no function {attribute!r}; it has {', '.join(own) or 'none'}"
        )
    return function  # type: ignore[no-any-return]


def _split_name(name: str, style: str) -> tuple[str, str]:
    if style == "verl" and name.endswith(".py"):
        return name, "compute_score"
    is_dotted = style == "slime" and ":" not in name and not name.endswith(".py")
    location, _, attribute = name.rpartition("." if is_dotted else ":")
    if not location or "://" in name:
        names = [*BUILT_INS, JUDGE]
        nearby = difflib.get_close_matches(name, names, n=1)
        raise InputError(
            f"{name!r} is not a built-in ({', '.join(names)}), 'file.py:name', "
            f"'package.module:name' or an HTTP URL"
            + "".join(f"; did you mean {near!r}?" for near in nearby)
        )
    return location, attribute


def place_of(function: Callable[..., Any]) -> str:
    """Where a function is defined, to follow a message about what it returned."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""


def describe_failure(error: BaseException) -> str:
    """The error, and the last line of the user's own file that it passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    package = Path(__file__).parents[1]
    machinery = ("<", f"{package}/rewards", f"{package}/agents", str(Path(inspect.__file__).parent))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(machinery)
    ]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return first_line(error) + "".join(f" ({f.filename}, line {f.lineno})" for f in own[-1:])


def _import_file(path: Path, sources: PinnedSources) -> ModuleType:
    path = path.resolve()
    if not (path.is_file() or str(path) in sources.known):
        raise InputError(f"there is no file {path}")
    sources.add_folder(path.parent)
    # Its own name lets a process that the reward spawns import it. A file called math.py or
    # json.py gets another, so that it displaces nothing.
    name = path.stem
    found = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if not found or found.origin != str(path):
        name = f"rollmesh_reward_{path.as_posix().encode().hex()}"
    if name in sys.modules:
        return sys.modules[name]
    loader = sources.loader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
