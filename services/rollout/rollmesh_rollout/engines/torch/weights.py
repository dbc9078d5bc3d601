"""The engine's weights, in the layout that its device multiplies fastest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear, Parameter
from torch.nn.functional import linear

from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.lm_head import float32_linear
from rollmesh.models.lora import Factors, adapter_of, factors_of
from rollmesh.models.prefix_tree import PrefixTree
from rollmesh.models.tensors import shapes_of
from rollmesh_rollout.engines.torch.cpu.prepack import prepacked

_PROBE = PrefixTree.of([np.array([3, 5, 7])])

# Each fused linear with its adapter, under the first of its layers.
Products = Mapping[Linear, Callable[[Tensor], Tensor]]


class EngineWeights:
    """Owns the model's parameters, and loads new values into them.

    A CPU rearranges a weight before each product, which for the few rows of a decode step takes
    about as long as the product. So linear layers keep theirs in oneDNN's layout instead.
    """

    def __init__(self, causal_lm: CausalLM, *, float32_head: bool = False) -> None:
        model = causal_lm.model
        adapter = adapter_of(causal_lm.parameters)
        self.shapes = shapes_of(adapter or causal_lm.parameters)
        self._unfused = causal_lm.parameters
        self._vision = causal_lm.vision
        self._loaders: dict[str, list[Callable[[Tensor], None]]] = defaultdict(list)
        self._names = {id(parameter): name for name, parameter in self._unfused.items()}
        self._uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self._prepacks = _can_prepack(causal_lm)
        self.products: dict[Linear, Callable[[Tensor], Tensor]] = {}
        causal_lm.use_fused_llama(model.dtype, self._fuse)
        layers: list[Any] = [m for m in model.modules() if type(m) is Linear]
        layers = [layer for layer in layers if id(layer.weight) in self._names]
        if causal_lm.fused_llama:
            layers = [model.get_output_embeddings()]
        if float32_head and model.dtype != torch.float32:
            # This refuses a model for which the trainer could not do the same.
            causal_lm.head.in_float32()
            head = model.get_output_embeddings()
            head.forward = lambda inputs: float32_linear(inputs, head.weight, head.bias)
            layers = [layer for layer in layers if layer is not head]
        if self._prepacks and (causal_lm.fused_llama or _are_only_called(layers, causal_lm)):
            for layer in layers:
                layer.forward = self._fuse([layer]).multiply
        # One parameter that still lay in the model's file would keep all of that in memory.
        for name, parameter in self._unfused.items():
            if parameter.is_cpu and name not in adapter:
                parameter.data = parameter.data.clone()

    @torch.no_grad()
    def load(self, name: str, values: Tensor) -> None:
        """Load one tensor. The model is whole again once all of a version's are in."""
        if name in self._vision.names:
            self._vision.forget()
        if name in self._unfused:
            self._unfused[name].copy_(values)
        for load in self._loaders[name]:
            load(values)

    @torch.no_grad()
    def _fuse(self, layers: list[Linear]) -> "_FusedLinear":
        fused = _FusedLinear(layers, prepacks=self._prepacks)
        self.products[layers[0]] = fused.adapted
        for index, layer in enumerate(layers):
            name = self._names[id(layer.weight)]
            self._loaders[name].append(partial(fused.load, index))
            if layer.bias is not None:
                self._loaders[self._names[id(layer.bias)]].append(partial(fused.load_bias, index))
            if self._uses[id(layer.weight)] == 1:
                del self._unfused[name]
            layer.weight = _placeholder(layer.weight)
        return fused


class _FusedLinear:
    """Linear layers that read one input, as one product."""

    def __init__(self, layers: list[Linear], *, prepacks: bool) -> None:
        self._widths = [len(layer.weight) for layer in layers]
        self._dtype = layers[0].weight.dtype
        first = layers[0].weight
        shape = sum(self._widths), first.shape[1]
        self._packed = prepacked(*shape, self._dtype) if prepacks else None
        self._weight = self._packed.weight if self._packed else first.new_empty(shape)
        for index, layer in enumerate(layers):
            self.load(index, layer.weight)
        self._bias = None
        if layers[0].bias is not None:
            self._bias = torch.cat([layer.bias for layer in layers])
        self._lora = _joined_factors(layers)

    def load(self, index: int, values: Tensor) -> None:
        """In place, since a new allocation for every version would fragment the heap."""
        if self._packed:
            self._packed.write(sum(self._widths[:index]), values)
        else:
            self._weight.split(self._widths)[index].copy_(values)

    def load_bias(self, index: int, values: Tensor) -> None:
        assert self._bias is not None
        self._bias.split(self._widths)[index].copy_(values)

    def multiply(self, inputs: Tensor) -> Tensor:
        """Without an adapter's part, which a layer that is called adds by its hook."""
        if self._packed:
            return self._packed.multiply(inputs, self._bias)
        return linear(inputs, self._weight, self._bias)

    def adapted(self, rows: Tensor) -> Tensor:
        """The layers' outputs side by side, with an adapter's part."""
        output = self.multiply(rows)
        if lora := self._lora:
            output.addmm_(linear(rows, lora.a), lora.b.T, alpha=lora.scale)
        return output

    def __call__(self, make_input: Callable[..., Tensor], *inputs: Tensor) -> Sequence[Tensor]:
        output = self.adapted(make_input(*inputs).to(self._dtype))
        return output.split_with_sizes(self._widths, dim=1) if len(self._widths) > 1 else [output]


def _joined_factors(layers: list[Linear]) -> Factors | None:
    """The layers' adapters as one, with a block-diagonal B. Their own parameters become views."""
    own = [factors_of(layer) for layer in layers]
    if not (present := list(filter(None, own))):
        return None
    a = torch.cat([each.a for each in present])
    b = a.new_zeros(sum(len(layer.weight) for layer in layers), len(a))
    start = 0
    for each, rows in zip(own, b.split([len(layer.weight) for layer in layers]), strict=True):
        if each:
            ranks = slice(start, start := start + len(each.a))
            each.a.data, each.b.data = a[ranks], rows[:, ranks].copy_(each.b)
    return Factors(a, b, present[0].scale)


def _can_prepack(causal_lm: CausalLM) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (causal_lm.supports_packing and causal_lm.device.type == "cpu" and is_x86):
        return False
    return bool(
        torch.backends.mkldnn.is_available()
        and (causal_lm.model.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


@torch.no_grad()
def _are_only_called(layers: list[Linear], causal_lm: CausalLM) -> bool:
    """Whether the model does without reading these layers' weights itself."""
    expected = causal_lm.hidden_states(_PROBE)
    with _weights_hidden(layers):
        return torch.equal(causal_lm.hidden_states(_PROBE), expected)


@contextmanager
def _weights_hidden(layers: list[Any]) -> Iterator[None]:
    weights = [layer.weight for layer in layers]
    for layer in layers:
        layer.forward = partial(linear, weight=layer.weight, bias=layer.bias)
        layer.weight = _placeholder(layer.weight)
    try:
        yield
    finally:
        for layer, weight in zip(layers, weights, strict=True):
            del layer.forward
            layer.weight = weight


def _placeholder(weight: Tensor) -> Parameter:
    """A NaN of the weight's shape and dtype. It takes no memory, and spoils whatever reads it."""
    return Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)
