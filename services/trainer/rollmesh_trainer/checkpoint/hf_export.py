"""Writes the model for `from_pretrained`.

Its files hold the float32 master weights. Its config declares the compute dtype, which is what
transformers and inference servers load them in unless told otherwise.
"""

import copy
import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from rollmesh.config.resolve import RunConfig
from rollmesh.models.hub import model_folder
from rollmesh.models.loading import compute_dtype
from rollmesh.weights.buckets import in_buckets
from rollmesh_trainer.backends.base import TrainBackend
from rollmesh_trainer.distributed.comm import Ranks
from rollmesh_trainer.distributed.gather import Gatherer

_DTYPE = torch.float32


def export_model(backend: TrainBackend, ranks: Ranks, config: RunConfig, folder: Path) -> None:
    """Export with all ranks. Rank 0 writes, and holds one bucket at a time."""
    doing = f"write the model in {folder.parent}"
    served = compute_dtype(config.model.dtype, ranks.device)
    if backend.whole_model is not None:
        with ranks.sharing_file_errors(doing):
            backend.whole_model.save_pretrained(folder, max_shard_size=config.weights.bucket_bytes)
            _with_dtype(served, copy.deepcopy(backend.whole_model.config)).save_pretrained(folder)
        return

    start = model_folder(config.model.source)
    model_config = AutoConfig.from_pretrained(start, trust_remote_code=False)
    gatherer = Gatherer(ranks, backend.weight_shards())
    shapes = backend.parameter_sets.shapes
    sizes = {name: math.prod(shape) * _DTYPE.itemsize for name, shape in shapes.items()}
    buckets = list(in_buckets(sorted(sizes.items()), config.weights.bucket_bytes))
    files: dict[str, str] = {}

    def write_bucket(names: list[str], file: str, tensors: dict[str, torch.Tensor]) -> None:
        for name in names:
            whole = None if ranks.rank else torch.empty(shapes[name], dtype=_DTYPE)
            gatherer.gather(name, _DTYPE, whole)
            if whole is not None:
                tensors |= backend.adapter.to_stored(name, whole)
        with ranks.sharing_file_errors(doing):
            if not ranks.rank:
                save_file(tensors, folder / file, {"format": "pt"})
                files.update(dict.fromkeys(tensors, file))

    for number, names in enumerate(buckets, start=1):
        file = f"model-{number:05d}-of-{len(buckets):05d}.safetensors"
        write_bucket(names, file, dict(backend.constants) if number == 1 else {})

    with ranks.sharing_file_errors(doing):
        if not ranks.rank:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
            _with_dtype(served, model_config).save_pretrained(folder)
            if (generation := Path(start, "generation_config.json")).exists():
                shutil.copyfile(generation, folder / generation.name)


def _with_dtype(dtype: torch.dtype, model_config: Any) -> Any:
    model_config.dtype = model_config.get_text_config().dtype = dtype
    return model_config
