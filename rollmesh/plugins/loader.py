"""Finds the function behind a reward's name. It runs users' code, in a reward process."""

import ast
import difflib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmesh.errors import InputError
from rollmesh.plugins.failures import describe_failure
from rollmesh.plugins.pinned_sources import PinnedSources
from rollmesh.rewards.adapters.slime_types import provide_slime_types
from rollmesh.rewards.registry import BUILT_INS, JUDGE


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


def _import_file(path: Path, sources: PinnedSources) -> ModuleType:
    path = path.resolve()
    try:
        source = sources.read(str(path))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"there is no file {path}") from None
    sources.add_folder(path.parent)
    nodes = ast.walk(ast.parse(source, path))
    if levels := max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0):
        return _import_in_package(path, levels, sources)
    # Its own name lets a process that the reward spawns import it. A file called math.py or
    # json.py gets another, so that it displaces nothing.
    found = _find(path.stem)
    name = path.stem if found and found.origin == str(path) else _private_name(path)
    return _execute(name, path, sources)


def _import_in_package(path: Path, levels: int, sources: PinnedSources) -> ModuleType:
    """For a file with relative imports, which reach up as many `levels`."""
    top = path.parents[min(levels, len(path.parents)) - 1]
    while top != top.parent and (top.parent / "__init__.py").is_file():
        top = top.parent
    sources.pin_folder(top)
    # Under its own name, where that is free, the package's absolute imports work too.
    found = _find(top.name)
    is_own = not found or str(top) in (found.submodule_search_locations or ())
    package = top.name if is_own and top.name.isidentifier() else _private_name(top)
    if (top / "__init__.py").is_file():
        _execute(package, top / "__init__.py", sources)
    elif package not in sys.modules:
        spec = ModuleSpec(package, None)
        spec.submodule_search_locations = [str(top)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    name = ".".join([package, *path.relative_to(top).with_suffix("").parts])
    return importlib.import_module(name.removesuffix(".__init__"))


def _find(name: str) -> ModuleSpec | None:
    return importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None


def _private_name(path: Path) -> str:
    return f"rollmesh_reward_{path.as_posix().encode().hex()}"


def _execute(name: str, path: Path, sources: PinnedSources) -> ModuleType:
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
