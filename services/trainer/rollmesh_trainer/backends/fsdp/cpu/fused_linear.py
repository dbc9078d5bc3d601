"""The linear layers of the lean stack on one rank, with a backward pass that keeps little."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear
from torch.nn.functional import linear

from rollmesh_trainer.backends.fsdp.cpu.overlap import Sideline


class TrainedProjection:
    """Its backward pass adds straight into the layers' gradients, which must exist.

    They are complete once the sideline has finished.
    """

    def __init__(self, layers: list[Linear], dtype: torch.dtype, sideline: Sideline) -> None:
        self._layers = layers
        self._sideline = sideline
        self._dtype = dtype
        # A copy only where the compute type is not the layer's own.
        self._weights = [layer.weight.detach().to(dtype) for layer in layers]
        for layer, weight in zip(layers, self._weights, strict=True):
            if not layer.weight.requires_grad:
                # A frozen model needs no master weights.
                layer.weight.data = weight

    def __call__(self, prelude: Callable[..., Tensor], *inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = _Project.apply(self, prelude, *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def refresh(self) -> None:
        """Follow the master weights."""
        for layer, weight in zip(self._layers, self._weights, strict=True):
            if layer.weight.dtype != self._dtype:
                weight.copy_(layer.weight.detach())

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        features = features.to(self._dtype)
        return tuple(
            linear(features, weight, None if layer.bias is None else layer.bias.to(self._dtype))
            for layer, weight in zip(self._layers, self._weights, strict=True)
        )

    def backward(self, features: Tensor, gradients: Sequence[Tensor]) -> Tensor:
        """Returns the gradient of the features."""
        narrow = features.to(self._dtype)
        # Views, since autograd may add to a gradient in place if nothing else shares its memory.
        self._sideline.do(partial(self._add_gradients, narrow, [each.T for each in gradients]))
        result = gradients[0] @ self._weights[0]
        for gradient, weight in zip(gradients[1:], self._weights[1:], strict=True):
            result.addmm_(gradient, weight)
        return result.to(features.dtype)

    def _add_gradients(self, features: Tensor, by_output: list[Tensor]) -> None:
        for layer, gradient in zip(self._layers, by_output, strict=True):
            total = layer.weight.grad
            assert total is not None
            if total.dtype == self._dtype:
                total.addmm_(gradient, features)
            else:
                total.add_(gradient @ features)
            if layer.bias is not None:
                assert layer.bias.grad is not None
                layer.bias.grad += gradient.sum(1, dtype=total.dtype)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, projection: TrainedProjection, prelude: Callable[..., Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        context.projection, context.prelude = projection, prelude
        context.save_for_backward(*inputs)
        return projection.forward(prelude(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [saved.detach().requires_grad_() for saved in context.saved_tensors]
        with torch.enable_grad():
            features = context.prelude(*inputs)
        gradient = context.projection.backward(features.detach(), gradients)
        return None, None, *torch.autograd.grad(features, inputs, gradient)
