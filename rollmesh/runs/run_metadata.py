"""run.json: which run a folder holds, and its resolved config.

People pass it around, so its secrets are redacted. A private file beside it then has the whole.
"""

import json
import re
from pathlib import Path

from pydantic import ValidationError

from rollmesh.config.migrate import read_stored_config
from rollmesh.config.resolve import RunConfig
from rollmesh.config.resume import require_resumable
from rollmesh.data.readers.encoding import read_text
from rollmesh.errors import InputError, first_line
from rollmesh.generation.settings import Frozen
from rollmesh.runs import formats
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import write_atomically
from rollmesh.utils.redaction import REDACTED, redact

_MAY_BE_A_KEY = re.compile(r'"[!#-~]{12,}"[,\]}]')


class RunMetadata(Frozen):
    format: int = formats.RUN_FOLDER
    run_id: str
    config: RunConfig


def write_record(path: Path, record: RunMetadata) -> None:
    shown = json.dumps(redact(record.model_dump(mode="json")), indent=2, ensure_ascii=False)
    if REDACTED in shown:
        whole = record.model_dump_json(indent=2)
        write_atomically(private_twin(path), whole.encode(), b"\n", private=True)
    # A key may have a name that does not give it away.
    calls = [call for reward in record.config.rewards.values() for call in (reward, *reward.parts)]
    is_private = REDACTED in shown or _MAY_BE_A_KEY.search(json.dumps([c.kwargs for c in calls]))
    write_atomically(path, shown.encode(), b"\n", private=bool(is_private))
    if REDACTED not in shown:
        private_twin(path).unlink(missing_ok=True)


def private_twin(path: Path) -> Path:
    return path.with_suffix(".private.json")


def read_record(path: Path, *, needs_secrets: bool = False) -> RunMetadata:
    """With its secrets, unless this is a copy of the folder that came without them."""
    record, twin = _read(path), private_twin(path)
    is_redacted = REDACTED in record.model_dump_json()
    return _read(twin) if is_redacted and (needs_secrets or twin.exists()) else record


def _read(path: Path) -> RunMetadata:
    text = read_text(path)
    try:
        stored = json.loads(text)
        formats.require_format(path, stored["format"], formats.RUN_FOLDER)
        return RunMetadata.model_validate(stored | {"config": read_stored_config(stored["config"])})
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


def open_run(folder: RunDir) -> RunMetadata:
    """For commands that read a run's folder. It has no secrets, though an older file may."""
    if not folder.record.exists():
        inner = RunDir(folder.root / "run")
        hint = f"; did you mean {inner.root}?" if inner.record.exists() else ""
        raise InputError(f"{folder.root} is not a run's folder: it has no run.json{hint}")
    record = _read(folder.record)
    return RunMetadata.model_validate_json(json.dumps(redact(record.model_dump(mode="json"))))


def previous_record(folder: RunDir, config: RunConfig) -> RunMetadata | None:
    """The record of the run that `config` would continue, or None in a fresh folder."""
    if not folder.record.exists():
        return None
    record = read_record(folder.record)
    require_resumable(record.config, config)
    return record
