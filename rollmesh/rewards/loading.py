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
from rollmesh.rewards.builtin import BUILT_INS
from rollmesh.rewards.sources import PinnedSources


def load_function(name: str, base_dir: Path, sources: PinnedSources) -> Callable[..., Any]:
    if name in BUILT_INS:
        return BUILT_INS[name]
    location, _, attribute = name.rpartition(":")
    if not location or "://" in name:
        nearby = difflib.get_close_matches(name, BUILT_INS, n=1)
        raise InputError(
            f"{name!r} is not a built-in ({', '.join(BUILT_INS)}), 'file.py:name' or "
            f"'package.module:name'" + "".join(f"; did you mean {near!r}?" for near in nearby)
        )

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

    function = vars(module).get(attribute)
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


def require_fitting_call(function: Callable[..., Any], mode: str, kwargs: dict[str, Any]) -> None:
    if mode == "group" and function in BUILT_INS.values():
        raise InputError('a built-in scores one sample at a time, so its mode is "per_sample"')
    try:
        inspect.signature(function).bind(None, **kwargs)
    except ValueError:
        raise InputError("it is not a Python function") from None
    except TypeError as error:
        arguments = ["samples" if mode == "group" else "sample", *(f"{key}=..." for key in kwargs)]
        raise InputError(
            f"it is called with ({', '.join(arguments)}), which does not fit "
            f"{inspect.signature(function)}: {error}"
        ) from None


def describe_failure(error: BaseException) -> str:
    """The error, and the last line of the user's own file that it passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    machinery = ("<", str(Path(__file__).parent), str(Path(inspect.__file__).parent))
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
