"""best/rollmesh.json: the evaluation that the model beside it was kept for."""

from pathlib import Path

from pydantic import ValidationError

from rollmesh.errors import InputError
from rollmesh.generation.settings import Frozen
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import make_folder, remove_folder, sync, write_atomically

_RECORD = "rollmesh.json"
_FIRST_STEP = "best-since"


class Best(Frozen):
    step: int
    eval: str
    reward: float

    def write(self, model_folder: Path) -> None:
        (model_folder / _RECORD).write_text(self.model_dump_json(indent=2) + "\n")


def retire_best(folder: RunDir, first_step: int) -> None:
    """Moves the model to exports/, since scores from that step on cannot be compared with its."""
    write_atomically(folder.root / _FIRST_STEP, b"%d\n" % first_step)
    if best := read_best(folder):
        kept = folder.export(best.step)
        remove_folder(kept)
        make_folder(kept.parent)
        folder.best.rename(kept)
        for changed in (kept.parent, folder.root):
            sync(changed)


def first_comparable_step(folder: RunDir) -> int:
    path = folder.root / _FIRST_STEP
    return int(path.read_text()) if path.exists() else 0


def read_best(folder: RunDir) -> Best | None:
    path = folder.best / _RECORD
    try:
        return Best.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        if not folder.best.exists():
            return None
        fault = "is missing"
    except ValidationError:
        fault = "is damaged"
    # The folder may be the user's own, and the next best model would replace it.
    raise InputError(f"{path} {fault}; move {folder.best} away, and resume")
