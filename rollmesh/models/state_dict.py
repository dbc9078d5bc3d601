"""How a model's parameters appear in its safetensors files.

In memory, transformers fuses the experts of a layer. Checkpoints, and SGLang, name each apart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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
    name: str
    shape: tuple[int, ...]
    # Where it begins among the parameter's elements.
    offset: int

    def of(self, parameter: Tensor) -> Tensor:
        return parameter.view(-1)[self.offset :][: math.prod(self.shape)].view(self.shape)


def stored_parts(model_type: str, name: str, shape: Sequence[int]) -> list[StoredPart]:
    if model_type not in _EXPERTS:
        return [StoredPart(name, tuple(shape), 0)]
    block, gate, up, down = _EXPERTS[model_type]
    name = name.replace(".mlp.", f".{block}.")
    experts, _, fused = name.rpartition(".")
    if not experts.endswith(".experts"):
        return [StoredPart(name, tuple(shape), 0)]
    projections = (gate, up) if fused == "gate_up_proj" else (down,)
    rows, columns = shape[1] // len(projections), shape[2]
    names = [f"{experts}.{e}.{kind}.weight" for e in range(shape[0]) for kind in projections]
    return [StoredPart(n, (rows, columns), index * rows * columns) for index, n in enumerate(names)]


def weight_files(source: str) -> list[Path]:
    """A model's safetensors files, downloaded if `source` is a hub id."""
    files = listed_weights(Path(model_folder(source, weights=True)))
    for path in (path for path in files if not path.exists()):
        raise InputError(f"model.name: {source} has no {path.name}, which this back end reads")
    require_unquantized_files(source, files)
    return files
