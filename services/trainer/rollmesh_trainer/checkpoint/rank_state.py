"""Saves and loads one rank's share of a checkpoint. All ranks call each function together."""

import json
from pathlib import Path

from rollmesh_trainer.backends.base import TrainBackend
from rollmesh_trainer.checkpoint.shards import TensorShard
from rollmesh_trainer.checkpoint.storage import ShardFiles, write_shards
from rollmesh_trainer.distributed.comm import Ranks

_OPTIMIZER_FILE = "optimizer.json"


def save_rank_state(
    backend: TrainBackend, ranks: Ranks, folder: Path, optimizer_steps: int, bucket_bytes: int
) -> None:
    with ranks.sharing_file_errors(f"write a checkpoint in {folder.parent}"):
        for prefix, shards in _shards_by_file_prefix(backend).items():
            write_shards(folder, prefix, ranks.rank, shards, bucket_bytes)
        if not ranks.rank:
            (folder / _OPTIMIZER_FILE).write_text(json.dumps({"steps": optimizer_steps}))


def load_rank_state(backend: TrainBackend, ranks: Ranks, folder: Path) -> int:
    """Load a checkpoint of any layout and backend, and return its number of optimizer steps."""
    with ranks.sharing_file_errors(f"load the checkpoint {folder}"):
        optimizer_steps: int = json.loads((folder / _OPTIMIZER_FILE).read_bytes())["steps"]
        for prefix, shards in _shards_by_file_prefix(backend).items():
            ShardFiles.of_checkpoint(folder, prefix).fill(shards)
    backend.resume(optimizer_steps)
    return optimizer_steps


def _shards_by_file_prefix(backend: TrainBackend) -> dict[str, list[TensorShard]]:
    checkpointed = backend.parameter_sets.checkpointed
    weights = [shard for shard in backend.weight_shards() if shard.name in checkpointed]
    return {"weights": weights, **backend.optimizer_shards()}
