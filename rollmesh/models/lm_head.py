"""From a model's hidden states to logits, for the whole vocabulary or a part of it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.nn.functional import embedding, linear


class LMHead(Protocol):
    """A model's output layer, run apart from the model so that logits can be made in chunks."""

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """Logits in float32, a row for each row of hidden states."""

    def restricted(self, columns: Tensor) -> "LMHead":
        """The head that makes only these columns of this one's logits."""


@dataclass(frozen=True)
class LinearHead:
    """The usual head: one linear layer."""

    weight: Tensor
    bias: Tensor | None
    has_sparse_gradient: bool = False

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, self.weight, self.bias).float()

    def restricted(self, columns: Tensor) -> "LinearHead":
        bias = None if self.bias is None else self.bias.index_select(0, columns)
        return LinearHead(embedding(columns, self.weight, sparse=self.has_sparse_gradient), bias)


@dataclass(frozen=True)
class ScaledHead:
    """The head of models that scale their logits, or bend them towards a cap."""

    inner: LMHead
    scale: float
    cap: float | None

    def __call__(self, hidden_states: Tensor) -> Tensor:
        logits = self.inner(hidden_states) * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def restricted(self, columns: Tensor) -> "ScaledHead":
        return ScaledHead(self.inner.restricted(columns), self.scale, self.cap)


@dataclass(frozen=True)
class IdentityHead:
    """The head for hidden states that are logits already."""

    columns: Tensor | None = None

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return (hidden_states if self.columns is None else hidden_states[:, self.columns]).float()

    def restricted(self, columns: Tensor) -> "IdentityHead":
        return IdentityHead(columns if self.columns is None else self.columns[columns])
