"""Checkpoints: weights and optimizer state at a published version."""

import json
import time
from pathlib import Path

from rollmesh.config.schema import TrainerSection
from rollmesh.errors import RunError, first_line
from rollmesh.files import folder_written_atomically, remove_folder
from rollmesh.runs import formats
from rollmesh_trainer.backend import Backend

_RECORD = "checkpoint.json"


class Checkpoints:
    def __init__(self, folder: Path, backend: Backend, settings: TrainerSection) -> None:
        self._folder = folder
        self._backend = backend
        self._settings = settings
        self._saved_at = time.monotonic()
        # A folder gets such a name only once it is whole. Version 0 is the model itself.
        steps = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
        self.version = max((int(step) for step in steps if step.isdecimal()), default=0)

    def load(self) -> None:
        if not self.version:
            return
        folder = self._path(self.version)
        try:
            record = json.loads((folder / _RECORD).read_bytes())
            formats.require_format(folder, record["format"], formats.CHECKPOINT)
        except (OSError, ValueError, KeyError) as error:
            raise RunError(f"cannot load the checkpoint {folder}: {first_line(error)}") from error
        self._backend.load_checkpoint(folder)

    def is_due(self, version: int, journal_bytes: int) -> bool:
        return (
            version % self._settings.checkpoint_every == 0
            or time.monotonic() - self._saved_at >= self._settings.checkpoint_every_s
            or journal_bytes >= self._settings.journal_max_gb * 1e9
        )

    def save(self, version: int) -> None:
        """The older ones go only after this one is whole."""
        with folder_written_atomically(self._path(version)) as folder:
            self._backend.save_checkpoint(folder)
            record = {"format": formats.CHECKPOINT, "version": version}
            (folder / _RECORD).write_text(json.dumps(record) + "\n")
        self.version, self._saved_at = version, time.monotonic()
        for other in (*self._folder.glob("step-*"), *self._folder.glob(".step-*")):
            if other != self._path(version):
                remove_folder(other)

    def _path(self, version: int) -> Path:
        return self._folder / f"step-{version}"
