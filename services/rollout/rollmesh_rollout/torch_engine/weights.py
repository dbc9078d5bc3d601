"""The engine's weights, in the layout that its device multiplies fastest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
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
        model = policy.model
        self.shapes = shapes_of(policy.parameters)
        self._plain = policy.parameters
        self._loaders: dict[str, list[Callable[[Tensor], None]]] = defaultdict(list)
        self._names = {id(parameter): name for name, parameter in self._plain.items()}
        self._uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self._prepacks = _can_prepack(policy)
        policy.use_lean_stack(model.dtype, self._take_over)
        layers: list[Any] = [m for m in model.modules() if type(m) is Linear]
        if policy.lean:
            layers = [model.get_output_embeddings()]
        if self._prepacks and (policy.lean or _are_only_called(layers, policy)):
            for layer in layers:
                layer.forward = self._take_over([layer]).multiply
        # One parameter that still lay in the model's file would keep all of that in memory.
        for parameter in self._plain.values():
            if parameter.is_cpu:
                parameter.data = parameter.data.clone()

    @torch.no_grad()
    def load(self, name: str, values: Tensor) -> None:
        """The model is whole again once every tensor of a version has been loaded."""
        if name in self._plain:
            self._plain[name].copy_(values)
        for load in self._loaders[name]:
            load(values)

    @torch.no_grad()
    def _take_over(self, layers: list[Linear]) -> "_Fused":
        fused = _Fused(layers, prepacks=self._prepacks)
        for index, layer in enumerate(layers):
            name = self._names[id(layer.weight)]
            self._loaders[name].append(partial(fused.load, index))
            if layer.bias is not None:
                self._loaders[self._names[id(layer.bias)]].append(partial(fused.load_bias, index))
            if self._uses[id(layer.weight)] == 1:
                del self._plain[name]
            layer.weight = _stand_in(layer.weight)
        return fused


class _Fused:
    """Linear layers that read one input, as one product."""

    def __init__(self, layers: list[Linear], *, prepacks: bool) -> None:
        self._prepacks = prepacks
        self._widths = [len(layer.weight) for layer in layers]
        weight = torch.cat([layer.weight for layer in layers])
        self._weight = _prepacked(weight) if prepacks else weight
        self._bias = None
        if layers[0].bias is not None:
            self._bias = torch.cat([layer.bias for layer in layers])
        self._arrived: dict[int, Tensor] = {}

    def load(self, index: int, values: Tensor) -> None:
        """In place, since a new allocation for every version would fragment the heap."""
        if not self._prepacks:
            self._weight.split(self._widths)[index].copy_(values)
            return
        # `values` is only lent. And some routers stay in float32, whatever the version's type.
        is_last = len(self._arrived) + 1 == len(self._widths)
        self._arrived[index] = values.to(self._weight.dtype, copy=not is_last)
        if is_last:
            parts = [self._arrived.pop(place) for place in range(len(self._widths))]
            self._weight.copy_(_prepacked(torch.cat(parts) if len(parts) > 1 else parts[0]))

    def load_bias(self, index: int, values: Tensor) -> None:
        assert self._bias is not None
        self._bias.split(self._widths)[index].copy_(values)

    def multiply(self, inputs: Tensor) -> Tensor:
        if not self._prepacks:
            return linear(inputs, self._weight, self._bias)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._weight, self._bias, "none", [], ""
        )
        return output

    def __call__(self, prelude: Callable[..., Tensor], *inputs: Tensor) -> Sequence[Tensor]:
        output = self.multiply(prelude(*inputs).to(self._weight.dtype))
        return output.split_with_sizes(self._widths, dim=1) if len(self._widths) > 1 else [output]


def _prepacked(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return packed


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
