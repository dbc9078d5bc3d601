"""`--set section.key=value` and `--unset section.key`."""

import tomllib
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from rollmesh.config.fields import Paths, Text
from rollmesh.config.keys import table_of, unknown_key
from rollmesh.config.schema import Config
from rollmesh.errors import InputError

_OPTIONAL_TEXTS = ((str, type(None)), (Text, type(None)))


def apply_set(raw: dict[str, Any], assignment: str) -> None:
    key, equals, text = assignment.partition("=")
    try:
        if not equals:
            raise InputError("write it as section.key=value")
        path = key.strip().split(".")
        annotation = _annotation(path)
        if path[0] == "eval" and len(path) == 2:
            raise InputError("write an evaluation's key as eval.NAME.key")
        _parent(raw, path)[path[-1]] = _parse_value(text, annotation)
    except InputError as error:
        # The value stays out of the message, since it may be a secret under a mistaken key.
        raise InputError(f"--set {key}: {error}") from None


def apply_unset(raw: dict[str, Any], key: str) -> None:
    path = key.strip().split(".")
    try:
        if path[0] == "eval" and len(path) > 1:
            evaluation = _find_evaluation(raw, path[1])
            if evaluation is None:
                raise InputError(f"there is no evaluation named {path[1]!r}")
            if len(path) == 2:
                raw["eval"].remove(evaluation)
                return
        table: Any = evaluation if path[0] == "eval" and len(path) > 1 else raw
        for name in path[0 if table is raw else 2 : -1]:
            table = table.get(name) if isinstance(table, dict) else None
        if isinstance(table, dict) and path[-1] in table:
            del table[path[-1]]
        else:
            # A key that is absent already is fine; a misspelt one is not.
            _annotation(path)
    except InputError as error:
        raise InputError(f"--unset {key}: {error}") from None


def _annotation(path: list[str]) -> Any:
    """The type that the schema gives a key."""
    annotation: Any = Config
    for depth, name in enumerate(path):
        if path[0] == "eval" and depth == 1:
            continue
        table: type[BaseModel] | None = table_of(annotation)
        if table is None:
            if get_origin(annotation) is dict:
                return Any
            raise InputError(f"{'.'.join(path[:depth])} is not a table")
        if name not in table.model_fields:
            raise InputError(unknown_key(path[: depth + 1], table))
        annotation = table.model_fields[name].annotation
    return annotation


def _parent(raw: dict[str, Any], path: list[str]) -> dict[str, Any]:
    """The table that holds a key, made if it is absent."""
    table, names = raw, path[:-1]
    if path[0] == "eval" and names:
        evaluation = _find_evaluation(raw, path[1])
        if evaluation is None:
            evaluation = {"name": path[1]}
            raw.setdefault("eval", []).append(evaluation)
        table, names = evaluation, names[2:]
    for name in names:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise InputError(f"{name} is not a table")
    return table


def _find_evaluation(raw: dict[str, Any], name: str) -> dict[str, Any] | None:
    evaluations = raw.get("eval", [])
    if not isinstance(evaluations, list) or not all(isinstance(e, dict) for e in evaluations):
        raise InputError("the config's evaluations are not [[eval]] tables")
    return next((entry for entry in evaluations if entry.get("name") == name), None)


def _parse_value(text: str, annotation: Any) -> Any:
    """Read a TOML value. A shell has often eaten the quotes, so anything else is a string."""
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        return text
    if annotation == Paths and isinstance(value, list):
        return value
    takes_text = annotation in (str, Paths) or get_args(annotation) in _OPTIONAL_TEXTS
    return text if takes_text and not isinstance(value, str) else value
