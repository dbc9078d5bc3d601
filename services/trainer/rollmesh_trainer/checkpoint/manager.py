"""Checkpoints: weights and optimizer state at a published version."""

import logging
import shutil
import time
from pathlib import Path

from rollmesh.config.sections.trainer import TrainerSection
from rollmesh.errors import RunError
from rollmesh.runs.checkpoint_metadata import (
    complete_checkpoints,
    verify_checkpoint,
    write_checkpoint_metadata,
)
from rollmesh.utils.atomic_io import atomic_folder, fsync_path, remove_folder
from rollmesh_trainer.distributed.worker_group import WorkerGroup

log = logging.getLogger(__name__)


class Checkpoints:
    """A run's checkpoints: which one is current, when the next is due, and which to keep."""

    def __init__(self, folder: Path, worker_group: WorkerGroup, settings: TrainerSection) -> None:
        self._folder = folder
        self._worker_group = worker_group
        self._settings = settings
        self._saved_at = time.monotonic()
        # Version 0 is the model itself.
        self.version = max(complete_checkpoints(folder), default=0)

    @property
    def has_others(self) -> bool:
        return any(version != self.version for version in complete_checkpoints(self._folder))

    def newest_up_to(self, version: int) -> int:
        return max((v for v in complete_checkpoints(self._folder) if v <= version), default=0)

    def go_back_to(self, published: int) -> None:
        """Make the newest up to `published` current. A restored ledger may not know the last."""
        known = self.newest_up_to(published)
        if self.version and not known:
            raise RunError(
                f"the checkpoint is at step {self.version}, but the ledger is at {published}: put "
                "ledger-copy.sqlite in the --run-dir of the staleness service, and start it again"
            )
        self.version = known

    def load(self) -> None:
        """Load the current checkpoint into the ranks, if there is one."""
        if self.version:
            # Its writer may have died before this, and the journal is about to rely on it.
            fsync_path(self._folder)
            verify_checkpoint(self.path(self.version), self.version)
            self._worker_group.load_checkpoint(self.path(self.version))

    def is_due(self, version: int, journal_bytes: int) -> bool:
        return (
            version % self._settings.checkpoint_every == 0
            or time.monotonic() - self._saved_at >= self._settings.checkpoint_every_s
            or journal_bytes >= self._settings.journal_max_gb * 1e9
        )

    def save(self, version: int) -> None:
        with atomic_folder(self.path(version)) as folder:
            self._worker_group.save_checkpoint(folder)
            write_checkpoint_metadata(folder, version)
        self.version, self._saved_at = version, time.monotonic()

    def make_room(self, sound: int | None) -> None:
        """Remove old ones before the next is written: on a tight disk, all but the newest."""
        self.remove_surplus(sound)
        if self.version:
            size = sum(file.stat().st_size for file in self.path(self.version).iterdir())
            if shutil.disk_usage(self._folder).free < size:
                log.warning("the disk is nearly full, so older checkpoints make way for the next")
                self.remove_surplus(sound, keep=1)

    def remove_surplus(self, sound: int | None, keep: int | None = None) -> None:
        """Remove old checkpoints. `sound` is the newest version known not to have collapsed.

        Beside the newest, two can stay: the one to go back to, and the next to take its place.
        """
        present = complete_checkpoints(self._folder)
        # Any later one is of steps that a restored ledger has lost.
        known = [version for version in present if version <= self.version]
        kept = known[-(keep or self._settings.keep_checkpoints) :]
        if sound is not None:
            kept += [self.newest_up_to(sound), *[v for v in known if v > sound][:1]]
        for version in present.keys() - kept:
            remove_folder(present[version])

    def path(self, version: int) -> Path:
        return self._folder / f"step-{version}"
