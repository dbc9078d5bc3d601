"""The `fsdp` back end: a transformers model, sharded by FSDP2 when there are several ranks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollmesh.config.resolve import RunConfig
from rollmesh.policy.loading import empty_model, load_model
from rollmesh.policy.policy import Policy
from rollmesh.policy.tensors import shapes_of
from rollmesh_trainer.micro_batches import MicroBatch
from rollmesh_trainer.piece_files import PieceFiles
from rollmesh_trainer.pieces import Piece, as_matrix, matrix_shape
from rollmesh_trainer.ranks import Ranks
from rollmesh_trainer.scoring import Scores
from rollmesh_trainer.shard import Kind, Objective, clip

T = TypeVar("T")


class _Root(torch.nn.Module):
    """FSDP gathers the embeddings and the output layer around this module's forward pass."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class FsdpShard:
    reports_scores = True

    def __init__(self, ranks: Ranks, config: RunConfig, dtype: torch.dtype) -> None:
        self.data_rank = ranks.rank
        self._ranks = ranks
        self._dtype = dtype
        self._max_grad_norm = config.optimizer.max_grad_norm
        source, is_sharded = config.model.source, ranks.size > 1
        model = (
            empty_model(source) if is_sharded else load_model(source, torch.float32, ranks.device)
        )
        self.whole_model = None if is_sharded else model
        self.constants: dict[str, Tensor] = {}
        self.shapes = shapes_of(dict(model.named_parameters()))
        self._root: Any = _Root(model)
        layers = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
        if is_sharded:
            self._shard(layers)
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        if is_sharded:
            self._load_shards(source)
        with torch.no_grad():
            self._policy: Policy = self._root(lambda: Policy(model))
        self._put_away()
        self.packs = self._policy.packs
        for layer in layers if config.trainer.recompute else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

        # AdamW passes over a parameter that has no gradient, but a zero gradient still moves it
        # by its momentum. With all of them allocated, skipping a flat group changes nothing.
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self._gradient_is_zero = True
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=config.optimizer.weight_decay, fused=True
        )

    def run(self, batches: Sequence[MicroBatch], objective: Objective, *, backward: bool) -> None:
        self._gradient_is_zero &= not backward
        for batch in batches:
            loss = objective(batch, Scores(*self._root(partial(self._score, batch))))
            if backward:
                loss.backward()
            self._put_away()

    def zero_gradient(self) -> None:
        if not self._gradient_is_zero:
            self._optimizer.zero_grad(set_to_none=False)
        self._gradient_is_zero = True

    def step(self, learning_rate: float) -> float:
        norm = 0.0
        if not self._gradient_is_zero:
            gradients = [_local(p.grad) for p in self.parameters.values() if p.grad is not None]
            norm = clip(gradients, gradients, self._max_grad_norm, self._ranks)
            if not math.isfinite(norm):
                return norm
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        return norm

    def pieces(self, kind: Kind) -> list[Piece]:
        pieces = []
        for name, parameter in self.parameters.items():
            local = _local(parameter if kind == "weights" else self._state(parameter)[kind])
            if local.numel():
                # FSDP cuts the first dimension into equal parts, of which the last may be short.
                shape = self.shapes[name]
                first = self._ranks.rank * math.ceil(shape[0] / self._ranks.size) if shape else 0
                row = matrix_shape((first, *shape[1:]))[0]
                pieces.append(Piece(name, row, 0, as_matrix(local)))
        return pieces

    def resume(self, optimizer_steps: int) -> None:
        for parameter in self.parameters.values():
            self._state(parameter)["step"].fill_(optimizer_steps)

    def _state(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self._optimizer.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=self._ranks.device)
            state["exp_avg"], state["exp_avg_sq"] = map(torch.zeros_like, (parameter, parameter))
        return state

    def _score(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        is_mixed = self._dtype != torch.float32
        with torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=is_mixed):
            scores = batch.score(self._policy.features(batch.tree), self._policy.head)
        return scores.logprobs, scores.entropies

    def _shard(self, layers: list[Any]) -> None:
        # One rank does without this import, which is slow.
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        device = self._ranks.device
        mesh = torch.distributed.init_device_mesh(device.type, (self._ranks.size,))
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32)
        for module in (*reversed(layers), self._root):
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
        files = PieceFiles.of_model(
            source, model.config.model_type, model.base_model_prefix, shapes
        )
        files.fill(self.pieces("weights"))
        files.fill(Piece(name, 0, 0, as_matrix(buffer)) for name, buffer in buffers.items())
        self.constants = {name: buffer.cpu() for name, buffer in buffers.items()}

    def _put_away(self) -> None:
        """The root stays gathered after a pass with no backward, and would miss the next step."""
        if self._ranks.size > 1:
            self._root.reshard()


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.detach()
    return local.to_local() if hasattr(local, "to_local") else local
