"""best/rollmesh.json: the evaluation result for which the best model was export."""

from pathlib import Path

from pydantic import ValidationError

from rollmesh.errors import InputError
from rollmesh.generation.settings import Frozen
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import fsync_path, make_folder, remove_folder, write_atomically

_METADATA_FILE = "rollmesh.json"
_FIRST_STEP_FILE = "best-since"


class BestResult(Frozen):
    """The step, evaluation and mean reward of the best model so far."""

    step: int
    eval: str
    reward: float

    def write(self, model_folder: Path) -> None:
        (model_folder / _METADATA_FILE).write_text(self.model_dump_json(indent=2) + "\n")


def retire_best(folder: RunDir, first_step: int) -> None:
    """Move the best model to exports/: scores from `first_step` on are not comparable with its."""
    write_atomically(folder.root / _FIRST_STEP_FILE, b"%d\n" % first_step)
    if best := read_best(folder):
        export = folder.export(best.step)
        remove_folder(export)
        make_folder(export.parent)
        folder.best.rename(export)
        for changed in (export.parent, folder.root):
            fsync_path(changed)


def first_comparable_step(folder: RunDir) -> int:
    """The first step that may compete for the best model. `retire_best` sets it."""
    path = folder.root / _FIRST_STEP_FILE
    return int(path.read_text()) if path.exists() else 0


def read_best(folder: RunDir) -> BestResult | None:
    """Read the best model's result, or return None if there is no best model yet."""
    path = folder.best / _METADATA_FILE
    try:
        return BestResult.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        if not folder.best.exists():
            return None
        problem = "is missing"
    except ValidationError:
        problem = "is damaged"
    # The folder may be the user's own, and the next best model would replace it.
    raise InputError(f"{path} {problem}; move {folder.best} away, and resume")
