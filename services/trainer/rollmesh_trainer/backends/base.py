"""What the trainer needs of a training back end. Advantages and losses stay outside it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from rollmesh.models.lm_head import LMHead
from rollmesh_trainer.backends.frozen_model import FrozenModel, Role
from rollmesh_trainer.batching.micro_batch import MicroBatch
from rollmesh_trainer.checkpoint.shards import TensorShard
from rollmesh_trainer.distributed.comm import Ranks

# The float32 master weights, and AdamW's two moments.
Kind = Literal["weights", "exp_avg", "exp_avg_sq"]
KINDS: tuple[Kind, ...] = ("weights", "exp_avg", "exp_avg_sq")

# From the features of a micro-batch's nodes and the output layer, to its share of the loss.
Objective = Callable[[MicroBatch, Tensor, LMHead], Tensor]


class TrainBackend(Protocol):
    """One rank's part of the model and its optimizer. All ranks call each method together."""

    # Of the whole model's parameters, under their Hugging Face names.
    shapes: dict[str, tuple[int, ...]]
    # The buffers that belong in an exported model.
    constants: dict[str, Tensor]
    # The transformers model, where one rank holds all of it, and otherwise None.
    whole_model: Any
    # Whether a micro-batch may have several rows.
    supports_packing: bool
    # Ranks with the same data rank get the same micro-batches, and one of them reports the scores.
    data_rank: int
    reports_scores: bool

    def load_frozen_model(self, source: str, role: Role) -> FrozenModel: ...

    def run(self, batches: Sequence[MicroBatch], objective: Objective, *, backward: bool) -> None:
        """With `backward`, add the gradient of the sum over all data ranks.

        Every rank has the same number of micro-batches, and at least one.
        """

    def zero_gradient(self) -> None: ...

    def step(self, learning_rate: float) -> float:
        """Take an optimizer step, and return the gradient's norm before clipping.

        If that is not finite, neither the weights nor the optimizer's state change.
        """

    def shards(self, kind: Kind) -> list[TensorShard]: ...

    def resume(self, optimizer_steps: int) -> None:
        """Called once the pieces have been filled from a checkpoint."""


def clip(gradients: list[Tensor], counted: list[Tensor], max_norm: float, ranks: Ranks) -> float:
    """Returns the norm over all ranks. `counted` lacks the gradients that another rank counts."""
    total = torch.nn.utils.get_total_norm(counted).to(ranks.device)
    if ranks.size > 1:
        total = total.square()
        torch.distributed.all_reduce(total)
        total = total.sqrt()
    if gradients and max_norm < (norm := float(total)) < math.inf:
        torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
    return float(total)
