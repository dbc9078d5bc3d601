"""The keys of `[optimizer]`."""

from typing import Literal

from pydantic import Field

from rollmesh.config.types import Natural
from rollmesh.generation.settings import Frozen


class OptimizerSection(Frozen):
    lr: float = Field(default=1e-6, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural = 0
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
