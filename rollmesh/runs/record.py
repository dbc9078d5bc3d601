"""run.json: which run a folder holds, and its resolved config."""

import json
from pathlib import Path

from pydantic import ValidationError

from rollmesh.config.resolve import RunConfig
from rollmesh.config.resume import require_resumable
from rollmesh.config.stored import read_stored_config
from rollmesh.data.text import read_text
from rollmesh.errors import InputError, first_line
from rollmesh.files import write_atomically
from rollmesh.generation.settings import Frozen
from rollmesh.runs import formats
from rollmesh.runs.folder import RunFolder


class RunRecord(Frozen):
    format: int = formats.RUN_FOLDER
    run_id: str
    config: RunConfig


def write_record(path: Path, record: RunRecord) -> None:
    write_atomically(path, record.model_dump_json(indent=2).encode(), b"\n")


def read_record(path: Path) -> RunRecord:
    text = read_text(path)
    try:
        stored = json.loads(text)
        formats.require_format(path, stored["format"], formats.RUN_FOLDER)
        return RunRecord.model_validate(stored | {"config": read_stored_config(stored["config"])})
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise InputError(
                f"{path} has the key {key}, which this release of rollmesh does not know; "
                "upgrade rollmesh"
            ) from None
        raise InputError(f"{path} is not the record of a run: {key}: {problem['msg']}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record of a run: {first_line(error)}") from None


def open_run(folder: RunFolder) -> RunRecord:
    """For commands that read a run's folder."""
    if not folder.record.exists():
        inner = RunFolder(folder.root / "run")
        hint = f"; did you mean {inner.root}?" if inner.record.exists() else ""
        raise InputError(f"{folder.root} is not a run's folder: it has no run.json{hint}")
    return read_record(folder.record)


def previous_record(folder: RunFolder, config: RunConfig) -> RunRecord | None:
    """The record of the run that `config` would continue, or None in a fresh folder."""
    if not folder.record.exists():
        return None
    record = read_record(folder.record)
    require_resumable(record.config, config)
    return record
