"""Refuses, before the first step, a run whose checkpoints and models would not fit on the disk."""

import shutil
from collections import defaultdict

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.runs.checkpoint_metadata import complete_checkpoints
from rollmesh.runs.run_dir import RunDir
from rollmesh_trainer.backends.parameter_sets import ParameterSets

_FLOAT32_BYTES = 4


def require_disk_space(
    config: RunConfig, folder: RunDir, sets: ParameterSets, version: int
) -> None:
    """Check for the steps after `version`. What grows with the samples is not counted."""
    trainer, steps = config.trainer, config.run.steps
    if not config.checks.disk_space or version >= steps:
        return
    keep, interval = trainer.keep_checkpoints, trainer.checkpoint_every
    # At short intervals, some wait for the samples that will show them to be sound.
    held = min(keep + 2, max(keep, (config.staleness.max_staleness + 1) // interval + 1))
    present = len(complete_checkpoints(folder.checkpoints))
    # With the last, and one that the clock or a signal may bring. An old one goes after the new.
    due = (steps - 1) // interval - version // interval + 2
    checkpoints = min(steps - version, due, max(1, held + 1 - present))
    every = trainer.export_every
    exports = steps // every - version // every if every else 0
    # final/, best/, and the next best, which is written beside the one that it replaces.
    models = 1 + (2 - folder.best.exists() if config.run.best else 0)
    model_bytes = _FLOAT32_BYTES * sets.count(sets.shapes)
    optimizer_state = len(config.optimizer.spec.state) * sets.count(sets.trainable)
    checkpoint_bytes = _FLOAT32_BYTES * (sets.count(sets.checkpointed) + optimizer_state)
    needs = [
        (folder.checkpoints, checkpoints, "checkpoint", checkpoint_bytes),
        (folder.exports, exports, "export", model_bytes),
        (folder.root, models, "model", model_bytes),
    ]
    # Those folders may be mounts or links.
    by_disk = defaultdict(list)
    for place, count, what, size in needs:
        if count:
            place = place if place.exists() else folder.root
            by_disk[place.stat().st_dev].append((place, count, what, size))
    for its_needs in by_disk.values():
        place = its_needs[-1][0]
        free = shutil.disk_usage(place).free
        if (needed := sum(count * size for _, count, _, size in its_needs)) > free:
            parts = ", ".join(
                f"{count} {what}{'s' * (count > 1)} of {_size(size)}"
                for _, count, what, size in its_needs
            )
            raise InputError(
                f"not enough disk space: {place} has {_size(free)} free, and the run needs "
                f"{_size(needed)} ({parts}). Make room, choose another --run-dir, or lower "
                "trainer.keep_checkpoints; checks.disk_space = false starts it all the same"
            )


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
