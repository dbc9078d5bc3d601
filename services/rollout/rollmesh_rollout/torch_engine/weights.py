"""The engine's weights, in the layout that its device multiplies fastest."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear, Parameter
from torch.nn.functional import linear

from rollmesh.policy.policy import Policy
from rollmesh.policy.tensors import shapes_of
from rollmesh.policy.tree import PrefixTree

_USUAL_ROWS = 32
_PROBE = PrefixTree.of([np.array([3, 5, 7])])


class EngineWeights:
    """It takes the policy's parameters over.

    A CPU rearranges a weight before each product, which for the few rows of a decode step takes
    about as long as the product. So linear layers keep theirs in oneDNN's layout instead.
    """

    def __init__(self, policy: Policy) -> None:
        self.shapes = shapes_of(policy.parameters)
        self._plain = policy.parameters
        self._prepacked: dict[str, list[_Prepacked]] = defaultdict(list)
        names = {id(parameter): name for name, parameter in self._plain.items()}
        layers: list[Any] = [m for m in policy.model.modules() if type(m) is Linear]
        if not (_can_prepack(policy) and _are_only_called(layers, policy)):
            return
        uses = [id(p) for _, p in policy.model.named_parameters(remove_duplicate=False)]
        for layer in layers:
            name = names[id(layer.weight)]
            if uses.count(id(layer.weight)) == 1:
                del self._plain[name]
            layer.forward = _Prepacked(layer.weight, layer.bias)
            layer.weight = _stand_in(layer.weight)
            self._prepacked[name].append(layer.forward)

    @torch.no_grad()
    def load(self, name: str, values: Tensor) -> None:
        if name in self._plain:
            self._plain[name].copy_(values)
        for layer in self._prepacked[name]:
            layer.load(values)


class _Prepacked:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._bias = bias
        # Some routers stay in float32, whatever the type of the model and of its versions.
        self._dtype = weight.dtype
        self.load(weight.detach())

    def load(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(self._dtype), _USUAL_ROWS)

    def __call__(self, inputs: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._weight, self._bias, "none", [], ""
        )
        return output


def _can_prepack(policy: Policy) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (policy.packs and policy.device.type == "cpu" and is_x86):
        return False
    return bool(
        torch.backends.mkldnn.is_available()
        and (policy.model.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


@torch.no_grad()
def _are_only_called(layers: list[Linear], policy: Policy) -> bool:
    """Whether the model does without reading these layers' weights itself."""
    expected = policy.features(_PROBE)
    with _weights_hidden(layers):
        return torch.equal(policy.features(_PROBE), expected)


@contextmanager
def _weights_hidden(layers: list[Any]) -> Iterator[None]:
    weights = [layer.weight for layer in layers]
    for layer in layers:
        layer.forward = partial(linear, weight=layer.weight, bias=layer.bias)
        layer.weight = _stand_in(layer.weight)
    try:
        yield
    finally:
        for layer, weight in zip(layers, weights, strict=True):
            del layer.forward
            layer.weight = weight


def _stand_in(weight: Tensor) -> Parameter:
    """It has the weight's shape and type, takes no memory, and spoils whatever reads it."""
    return Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)
