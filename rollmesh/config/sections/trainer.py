"""The keys of `[trainer]`."""

from typing import Literal

from pydantic import Field

from rollmesh.config.types import Count, Natural, Ranks
from rollmesh.errors import InputError
from rollmesh.generation.settings import Frozen, Seconds


class TrainerSection(Frozen):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    ranks: Ranks | None = None
    gpus: tuple[Natural, ...] | None = None
    tensor_parallel: Ranks = 1
    pipeline_parallel: Ranks = 1
    expert_parallel: Ranks = 1
    recompute: bool = False
    micro_batch_tokens: Count = 1024
    skip_flat_groups: bool = True
    checkpoint_every: Count = 50
    checkpoint_every_s: Seconds = 1800.0
    keep_checkpoints: Count = 2
    journal_max_gb: float = Field(default=8.0, gt=0)
    export_every: Count | None = None
    timeout_s: Seconds = 3600.0


def count_ranks(trainer: TrainerSection) -> int:
    gpus = trainer.gpus or ()
    ranks = trainer.ranks or len(gpus) or 1
    if len(set(gpus)) < len(gpus):
        raise InputError("trainer.gpus lists a GPU twice, and each rank needs its own")
    if gpus and ranks % len(gpus):
        raise InputError(
            f"trainer.ranks ({ranks}) must be a multiple of the {len(gpus)} trainer.gpus of a node"
        )
    sizes = {
        "tensor_parallel": trainer.tensor_parallel,
        "pipeline_parallel": trainer.pipeline_parallel,
        "expert_parallel": trainer.expert_parallel,
    }
    used = {f"trainer.{key}": size for key, size in sizes.items() if size > 1}
    if used and trainer.backend != "megatron":
        raise InputError(f'{next(iter(used))} needs trainer.backend = "megatron"')
    # The ranks of a stage are split once for attention, and once more for the experts.
    for key in ("tensor_parallel", "expert_parallel"):
        if ranks % (product := sizes[key] * trainer.pipeline_parallel):
            factors = [name for name in used if name.endswith((key, "pipeline_parallel"))]
            raise InputError(
                f"trainer.ranks ({ranks}) must be a multiple of {' x '.join(factors)} ({product})"
            )
    return ranks
