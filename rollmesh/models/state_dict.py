"""The adapter between a model's parameters in memory and the tensors in its files.

In memory, transformers fuses the experts of a layer. A model's files, and SGLang, name each apart.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from rollmesh.errors import InputError
from rollmesh.models.hub import model_folder
from rollmesh.models.quantization import listed_weights, require_unquantized_files

# The name of the block, and of an expert's gate, up and down projections.
_QWEN = ("mlp", "gate_proj", "up_proj", "down_proj")
_EXPERTS = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen2_moe": _QWEN,
    "qwen3_moe": _QWEN,
}


@dataclass(frozen=True)
class StoredPart:
    """One tensor of a model's files: all of a parameter, or a contiguous part of it."""

    name: str
    shape: tuple[int, ...]
    # Where it begins among the parameter's elements.
    offset: int = 0

    def of(self, parameter: Tensor) -> Tensor:
        """This part, as a view of the whole parameter."""
        return parameter.view(-1)[self.offset :][: math.prod(self.shape)].view(self.shape)


class StateDictAdapter:
    """Names a model's tensors as its files do, for sharded loading, export and weight sync.

    Checkpoints and weight versions keep the names that parameters have in memory.
    """

    def __init__(self, model: Any) -> None:
        """`model` is a transformers model, whose weights need not be loaded."""
        self._model_type: str = model.config.model_type
        self._base_prefix: str = model.base_model_prefix

    def stored_parts(self, name: str, shape: Sequence[int]) -> list[StoredPart]:
        """The tensors that a parameter is stored as."""
        if self._model_type not in _EXPERTS:
            return [StoredPart(name, tuple(shape))]
        block, gate, up, down = _EXPERTS[self._model_type]
        name = name.replace(".mlp.", f".{block}.")
        experts, _, fused = name.rpartition(".")
        if not experts.endswith(".experts"):
            return [StoredPart(name, tuple(shape))]
        projections = (gate, up) if fused == "gate_up_proj" else (down,)
        rows, columns = shape[1] // len(projections), shape[2]
        names = [f"{experts}.{e}.{kind}.weight" for e in range(shape[0]) for kind in projections]
        return [StoredPart(n, (rows, columns), i * rows * columns) for i, n in enumerate(names)]

    def to_stored(self, name: str, parameter: Tensor) -> dict[str, Tensor]:
        """Views of a whole parameter, under their stored names."""
        return {part.name: part.of(parameter) for part in self.stored_parts(name, parameter.shape)}

    def find(self, part: StoredPart, stored_names: Container[str]) -> str | None:
        """The name of a part in some files, which may be those of the model without its head."""
        names = part.name, part.name.removeprefix(f"{self._base_prefix}.")
        return next((name for name in names if name in stored_names), None)


def weight_files(source: str) -> list[Path]:
    """A model's safetensors files, downloaded if `source` is a hub id."""
    files = listed_weights(Path(model_folder(source, weights=True)))
    if missing := [path.name for path in files if not path.exists()]:
        raise InputError(f"model.name: {source} has no {missing[0]}, which this backend reads")
    require_unquantized_files(source, files)
    return files
