"""Reads a config file."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollmesh.config.keys import explain
from rollmesh.config.overrides import apply_set, apply_unset
from rollmesh.config.resolve import RunConfig, resolve
from rollmesh.config.schema import Config
from rollmesh.data.text import read_text
from rollmesh.errors import InputError


def load_config(path: Path, sets: Sequence[str] = (), unsets: Sequence[str] = ()) -> RunConfig:
    try:
        raw = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    for key in unsets:
        apply_unset(raw, key)
    for assignment in sets:
        apply_set(raw, assignment)
    try:
        return resolve(_validate(raw), path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _validate(raw: dict[str, Any]) -> Config:
    try:
        # Through JSON, strict validation takes lists for tuples, but no "3" or true for a number.
        config = Config.model_validate_json(json.dumps(raw, default=str))
    except ValidationError as error:
        raise InputError(explain(error, raw)) from None
    try:
        json.dumps(raw, default=str, allow_nan=False)
    except ValueError:
        raise InputError("a table of keyword arguments has nan or inf, which JSON lacks") from None
    return config
