"""best/rollmesh.json: the evaluation that the model beside it was kept for."""

from pathlib import Path

from pydantic import ValidationError

from rollmesh.errors import InputError
from rollmesh.generation.settings import Frozen
from rollmesh.runs.folder import RunFolder

_RECORD = "rollmesh.json"


class Best(Frozen):
    step: int
    eval: str
    reward: float

    def write(self, model_folder: Path) -> None:
        (model_folder / _RECORD).write_text(self.model_dump_json(indent=2) + "\n")


def read_best(folder: RunFolder) -> Best | None:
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
