"""What is read of a Hugging Face model before Megatron builds its own."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rollmesh.config.resolve import ResolvedTrainer
from rollmesh.models.loading import empty_model
from rollmesh.models.tensors import shapes_of
from rollmesh_trainer.backends.megatron.model import TreeModel
from rollmesh_trainer.checkpoint.storage import ShardFiles
from rollmesh_trainer.preflight.parallelism import Architecture


@dataclass(frozen=True)
class MetaModel:
    shapes: dict[str, tuple[int, ...]]
    architecture: Architecture
    frequencies: Tensor
    files: ShardFiles

    @classmethod
    def of(cls, source: str) -> Self:
        model = empty_model(source)
        shapes = shapes_of(dict(model.named_parameters()))
        architecture = Architecture.of(model.config)
        files = ShardFiles.of_model(source, model.config.model_type, "model", shapes)
        return cls(shapes, architecture, model.model.rotary_emb.inv_freq, files)

    def build(
        self, settings: ResolvedTrainer, dtype: torch.dtype, device: torch.device
    ) -> TreeModel:
        """This rank's part of the model, with no weights in it yet."""
        return TreeModel(self.architecture, settings, self.frequencies, dtype, device)
