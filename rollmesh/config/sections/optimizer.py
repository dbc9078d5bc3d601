"""The keys of `[optimizer]`, and the registry of optimizers."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from rollmesh.config.types import Natural, one_of
from rollmesh.generation.settings import Frozen


@dataclass(frozen=True)
class OptimizerSpec:
    """What the trainer must know of an optimizer to run, shard and checkpoint it."""

    # "module:function". It makes a `torch.optim.Optimizer` of the named parameters and this table.
    build: str
    # The keys of its state, each a tensor like the parameter. They name a checkpoint's files.
    state: tuple[str, ...]
    # Whether any slice of a parameter can be updated alone. If not, it gets whole parameters.
    is_elementwise: bool = True


OPTIMIZERS = {
    "adamw": OptimizerSpec("rollmesh_trainer.optim.adamw:build", state=("exp_avg", "exp_avg_sq")),
}


class OptimizerSection(Frozen):
    """The optimizer and its learning rate."""

    name: Annotated[str, one_of(OPTIMIZERS)] = Field(
        default="adamw",
        description=f"The optimizer: {', '.join(f'`{name}`' for name in OPTIMIZERS)}. "
        "AdamW has betas of 0.9 and 0.999, and an epsilon of 1e-8.",
    )
    lr: float = Field(default=1e-6, ge=0, description="The peak learning rate.")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        default="constant",
        description="How the rate changes after the warm-up. `linear` and `cosine` fall towards 0 "
        "at the end of the run.",
    )
    warmup_steps: Natural = Field(
        default=0, description="The number of steps in which the rate rises linearly to `lr`."
    )
    weight_decay: float = Field(
        default=0.0, ge=0, description="The weight decay. It applies to every parameter."
    )
    max_grad_norm: float = Field(
        default=1.0, gt=0, description="The gradient is clipped to this norm."
    )

    @property
    def spec(self) -> OptimizerSpec:
        return OPTIMIZERS[self.name]
