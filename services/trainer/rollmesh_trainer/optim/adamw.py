"""AdamW, with torch's default betas and epsilon."""

import torch
from torch import Tensor

from rollmesh.config.sections.optimizer import OptimizerSection


def build(parameters: dict[str, Tensor], settings: OptimizerSection) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters.values(), weight_decay=settings.weight_decay, fused=True)
