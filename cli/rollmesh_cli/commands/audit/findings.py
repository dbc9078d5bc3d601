"""What an audit reports."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    """The kinds of fault that an audit finds."""

    # A published step, a committed group, or the log of a step, sample or evaluation.
    LOST = "lost"
    # Trained or logged more often than the ledger says.
    DOUBLED = "doubled"
    TOO_OLD = "too_old"
    # A slot that was passed over without a recorded reason.
    SKIPPED = "skipped"
    # A file that cannot be read, or that contradicts itself.
    DAMAGED = "damaged"


@dataclass(frozen=True)
class Finding:
    """One fault, in words."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Audit:
    """What an audit has checked, and what it has found."""

    # The ledger or its copy. None if there is neither, or it cannot be read.
    ledger: str | None
    steps: int
    groups: int
    samples: int
    evaluations: int
    # How many slots met each fate.
    slots: dict[str, int]
    findings: list[Finding]

    @property
    def counts(self) -> dict[str, int]:
        return {kind.value: sum(each.kind is kind for each in self.findings) for kind in Kind}
