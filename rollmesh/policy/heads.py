"""From a model's features to logits, for the whole vocabulary or a part of it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.nn.functional import linear


class Head(Protocol):
    def __call__(self, features: Tensor) -> Tensor:
        """Logits in float32, a row for each row of features."""

    def restricted(self, columns: Tensor) -> "Head":
        """The head that makes only these columns of this one's logits."""


@dataclass(frozen=True)
class LinearHead:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias).float()

    def restricted(self, columns: Tensor) -> "LinearHead":
        bias = None if self.bias is None else self.bias.index_select(0, columns)
        return LinearHead(self.weight.index_select(0, columns), bias)


@dataclass(frozen=True)
class IdentityHead:
    """For features that are logits already."""

    columns: Tensor | None = None

    def __call__(self, features: Tensor) -> Tensor:
        return (features if self.columns is None else features[:, self.columns]).float()

    def restricted(self, columns: Tensor) -> "IdentityHead":
        return IdentityHead(columns if self.columns is None else self.columns[columns])
