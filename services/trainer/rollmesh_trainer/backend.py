"""What the trainer needs of a training backend. Advantages and losses stay outside it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from rollmesh.v1 import weights_pb2
from rollmesh_trainer.rows import Row
from rollmesh_trainer.scoring import Scores

# The share of the whole update's loss that falls to one micro-batch.
Objective = Callable[[Sequence[Row], Scores], Tensor]


class Backend(Protocol):
    """Its methods block, and are all called from one thread."""

    def score(self, rows: Sequence[Row]) -> dict[Row, Tensor]:
        """The log-probabilities of each row's sampled tokens, without a gradient."""

    def accumulate(self, rows: Sequence[Row], objective: Objective) -> None:
        """Set the gradient to that of the objective, summed over micro-batches. No rows give 0."""

    def apply(self, learning_rate: float) -> float:
        """Take an optimizer step, and return the gradient's norm before clipping.

        If that is not finite, neither the weights nor the optimizer's state change.
        """

    def manifest(self) -> weights_pb2.Manifest:
        """The layout of the weights that workers get, without digests."""

    def write_weights(self, into: memoryview) -> None:
        """Fill a block with the weights, as `manifest` lays them out."""

    def save_checkpoint(self, folder: Path) -> None: ...

    def load_checkpoint(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Write the model for `from_pretrained`."""
