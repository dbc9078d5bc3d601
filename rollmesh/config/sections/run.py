"""The keys of `[run]` and `[checks]`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rollmesh.config.types import Count, Text
from rollmesh.generation.settings import Frozen

Tracker = Literal["tensorboard", "wandb"]


def _listed(value: object) -> object:
    """One name stands for a list of one, and "none" for an empty one."""
    if isinstance(value, str):
        return () if value == "none" else (value,)
    return tuple(value) if isinstance(value, list) else value


class RunSection(Frozen):
    steps: Count
    groups_per_step: Count = 32
    seed: int = Field(default=0, ge=0, lt=2**63)
    report_to: Annotated[tuple[Tracker, ...], BeforeValidator(_listed)] = ()
    best: Text | None = None


class ChecksSection(Frozen):
    agreement: bool = True
    max_logprob_gap: Annotated[float, Field(gt=0)] | None = None
    collapse: bool = True
    disk_space: bool = True
