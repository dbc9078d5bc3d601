"""The models that a run leaves for `from_pretrained`: final/, best/ and exports/."""

import logging
from collections.abc import Iterable
from pathlib import Path

from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.runs.best import Best, first_comparable_step, read_best, retire_best
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.atomic_io import folder_written_atomically
from rollmesh.v1.staleness_pb2 import Evaluation
from rollmesh_trainer.distributed.worker_group import WorkerGroup

log = logging.getLogger(__name__)


class SavedModels:
    """Writes the backend's present weights. Its methods block."""

    def __init__(
        self, config: RunConfig, worker_group: WorkerGroup, tokenizer: Tokenizer, folder: RunDir
    ) -> None:
        self._config = config
        self._worker_group = worker_group
        self._tokenizer = tokenizer
        self._folder = folder
        self._best = read_best(folder)
        self._is_first = True

    def write(self, path: Path, best: Best | None = None) -> None:
        with folder_written_atomically(path) as folder:
            self._worker_group.export(folder)
            self._tokenizer.save(folder)
            if best:
                best.write(folder)

    def export_if_due(self, version: int) -> None:
        every, path = self._config.trainer.export_every, self._folder.export(version)
        if every and version and version % every == 0 and not path.exists():
            self.write(path)

    def may_be_evaluated(self, version: int) -> bool:
        """Spares most steps a call for the list of evaluations, which grows with the run."""
        run = self._config.run
        # After a resume, a version may still be held by the settings from before.
        is_first, self._is_first = self._is_first, False
        return any(
            is_first or version == run.steps or (e.every and version % e.every == 0)
            for e in self._config.eval
            if e.name == run.best
        )

    def keep_if_best(self, version: int, evaluations: Iterable[Evaluation]) -> None:
        """Of equal scores the first stays."""
        if version < first_comparable_step(self._folder):
            return
        name = self._config.run.best
        for result in evaluations:
            is_its = (result.name, result.weights.version) == (name, version)
            if is_its and result.HasField("reward"):
                self._consider(Best(step=version, eval=result.name, reward=result.reward))

    def _consider(self, found: Best) -> None:
        if self._best and self._best.eval != found.eval:
            retire_best(self._folder, found.step)
        elif self._best and found.reward <= self._best.reward:
            return
        self.write(self._folder.best, found)
        self._best = found
        log.info("version %d is the best so far in the evaluation %s", found.step, found.eval)
