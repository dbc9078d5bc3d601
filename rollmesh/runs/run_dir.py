"""Where things lie in a run's folder. docs/reference/run-folder.md describes each."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunDir:
    root: Path

    @property
    def record(self) -> Path:
        return self.root / "run.json"

    @property
    def token(self) -> Path:
        return self.root / "token"

    @property
    def inputs(self) -> Path:
        return self.root / "inputs.json"

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def launcher_lock(self) -> Path:
        return self.root / ".launcher.lock"

    @property
    def trainer_lock(self) -> Path:
        return self.root / ".trainer.lock"

    @property
    def mesh(self) -> Path:
        return self.root / "mesh.json"

    @property
    def ledger(self) -> Path:
        return self.root / "ledger" / "ledger.sqlite"

    @property
    def ledger_copy(self) -> Path:
        return self.root / "ledger-copy.sqlite"

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def final(self) -> Path:
        return self.root / "final"

    @property
    def best(self) -> Path:
        return self.root / "best"

    @property
    def exports(self) -> Path:
        return self.root / "exports"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def evals(self) -> Path:
        return self.root / "evals.jsonl"

    @property
    def timeline(self) -> Path:
        return self.root / "timeline.jsonl"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def samples(self) -> Path:
        return self.root / "samples"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    def export(self, step: int) -> Path:
        return self.exports / f"step-{step}"

    def trained_samples(self, step: int) -> Path:
        return self.samples / f"step-{step:06d}.jsonl"

    def dropped_samples(self, slot: int) -> Path:
        return self.samples / "dropped" / f"slot-{slot:08d}.jsonl"

    def evaluation_samples(self, name: str, step: int) -> Path:
        return self.samples / "eval" / name / f"step-{step:06d}.jsonl"

    def log(self, service: str) -> Path:
        return self.logs / f"{service}.log"

    def outputs(self) -> list[Path]:
        """What a run would overwrite, if it were there before the run."""
        return [
            self.ledger,
            self.ledger_copy,
            self.journal,
            self.checkpoints,
            self.final,
            self.best,
            self.exports,
            self.metrics,
            self.evals,
            self.timeline,
            self.samples,
        ]
