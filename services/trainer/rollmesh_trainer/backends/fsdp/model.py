"""A transformers model on the trainer's ranks, sharded by FSDP2 when there are several."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.loading import empty_model, load_model
from rollmesh.models.prefix_tree import PrefixTree
from rollmesh.models.tensors import shapes_of
from rollmesh_trainer.backends.frozen_model import HiddenStates, Role
from rollmesh_trainer.backends.fsdp.cpu.fused_linear import TrainedFusedLinear
from rollmesh_trainer.backends.fsdp.cpu.overlap import OverlapThreads
from rollmesh_trainer.checkpoint.shards import TensorShard, as_matrix, matrix_shape
from rollmesh_trainer.checkpoint.storage import ShardFiles
from rollmesh_trainer.distributed.comm import Ranks

T = TypeVar("T")


class _Root(torch.nn.Module):
    """FSDP gathers the embeddings and the output layer around this module's forward pass."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class FsdpModel:
    def __init__(self, source: str, ranks: Ranks, dtype: torch.dtype, role: Role) -> None:
        self._ranks = ranks
        self._dtype = dtype
        is_sharded = ranks.size > 1
        stored = dtype if role == "teacher" else torch.float32
        model = empty_model(source) if is_sharded else load_model(source, stored, ranks.device)
        self.whole_model = None if is_sharded else model
        self.constants: dict[str, Tensor] = {}
        self.shapes = shapes_of(dict(model.named_parameters()))
        self._root: Any = _Root(model)
        kinds = model._no_split_modules or ()
        self.layers: list[Any] = [m for m in model.modules() if type(m).__name__ in kinds]
        model.requires_grad_(role == "policy")
        if is_sharded:
            # Every pass would cast a frozen model's weights to the compute type anyway.
            _cast(model.parameters(), torch.float32 if role == "policy" else dtype)
            self._shard()
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        if is_sharded:
            self._load_shards(source)
        with torch.no_grad():
            self.policy: CausalLM = self._root(lambda: CausalLM(model, is_sharded=is_sharded))
        self.reshard_parameters()
        self.overlap = OverlapThreads(ranks.device)
        self._projections: list[TrainedFusedLinear] = []
        if not is_sharded:
            self.policy.use_fused_llama(dtype, self._make_projection)
        if role == "reference" and not is_sharded:
            # Only what autocast would cast, so that it computes exactly as the policy does.
            linears = (m for layer in self.layers for m in layer.modules())
            _cast((m.weight for m in linears if type(m) is torch.nn.Linear), dtype)

    def refresh_compute_weights(self) -> None:
        """Before the first pass after the parameters may have changed."""
        for projection in self._projections:
            self.overlap.do(projection.refresh)
        self.overlap.finish()

    def recompute_layers(self) -> None:
        if lean := self.policy.lean:
            lean.layers = [partial(checkpoint, layer, use_reentrant=False) for layer in lean.layers]
        for layer in self.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def compute(self, work: Callable[[], T]) -> T:
        """`work` may use `policy`. What needs a gradient must be among the tensors it returns."""
        is_mixed = self._dtype != torch.float32
        with torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=is_mixed):
            result: T = self._root(work)
        return result

    def reshard_parameters(self) -> None:
        """The root stays gathered after a pass with no backward, and would miss the next step."""
        if self._ranks.size > 1:
            self._root.reshard()

    def shards(self, like_parameter: Callable[[Tensor], Tensor]) -> list[TensorShard]:
        """This rank's share of a tensor that is laid out like each parameter."""
        shards = []
        for name, parameter in self.parameters.items():
            own = local(like_parameter(parameter))
            if own.numel():
                # FSDP cuts the first dimension into equal parts, of which the last may be short.
                shape = self.shapes[name]
                first = self._ranks.rank * math.ceil(shape[0] / self._ranks.size) if shape else 0
                row = matrix_shape((first, *shape[1:]))[0]
                shards.append(TensorShard(name, row, 0, as_matrix(own)))
        return shards

    def _make_projection(self, layers: list[torch.nn.Linear]) -> TrainedFusedLinear:
        self._projections.append(TrainedFusedLinear(layers, self._dtype, self.overlap))
        return self._projections[-1]

    def _shard(self) -> None:
        # One rank does without this import, which is slow.
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        device = self._ranks.device
        mesh = torch.distributed.init_device_mesh(device.type, (self._ranks.size,))
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32)
        for module in (*reversed(self.layers), self._root):
            sharded = fully_shard(module, mesh=mesh, mp_policy=precision)
            # A sum, since each row's share of the loss already counts the whole update.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        buffers = dict(self._root.named_buffers())
        self._root.to_empty(device=device)
        for name, buffer in buffers.items():
            self._root.get_buffer(name).copy_(buffer)

    def _load_shards(self, source: str) -> None:
        model = self._root.model
        saved = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        shapes = {**self.shapes, **shapes_of(buffers)}
        files = ShardFiles.of_model(
            source, model.config.model_type, model.base_model_prefix, shapes
        )
        files.fill(self.shards(lambda parameter: parameter))
        files.fill(TensorShard(name, 0, 0, as_matrix(buffer)) for name, buffer in buffers.items())
        self.constants = {name: buffer.cpu() for name, buffer in buffers.items()}


class FsdpFrozenModel:
    def __init__(self, source: str, ranks: Ranks, dtype: torch.dtype, role: Role) -> None:
        self._model = FsdpModel(source, ranks, dtype, role)
        self._policy = self._model.policy
        self._vocabulary = self._policy.model.config.get_text_config().vocab_size
        self.supports_packing = self._policy.supports_packing

    def views(self, trees: Sequence[PrefixTree]) -> Iterator[HiddenStates]:
        """The output layer is never put away, since the policy's backward pass reads it."""
        for tree in trees:
            with torch.no_grad():
                hidden_states = self._model.compute(
                    partial(self._policy.hidden_states, tree.within(self._vocabulary))
                )
            yield HiddenStates(hidden_states, self._policy.head)


def local(tensor: Any) -> Tensor:
    own: Tensor = tensor.detach()
    return own.to_local() if hasattr(own, "to_local") else own


def _cast(parameters: Iterator[Tensor], dtype: torch.dtype) -> None:
    for parameter in parameters:
        parameter.data = parameter.data.to(dtype)
