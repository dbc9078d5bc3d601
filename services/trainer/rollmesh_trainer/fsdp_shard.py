"""The `fsdp` back end: a transformers model and torch's AdamW."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from rollmesh.config.resolve import RunConfig
from rollmesh.policy.routers import Routers
from rollmesh_trainer.anchors import Anchor, Role
from rollmesh_trainer.fsdp_model import FsdpAnchor, FsdpModel, local
from rollmesh_trainer.micro_batches import MicroBatch
from rollmesh_trainer.pieces import Piece
from rollmesh_trainer.ranks import Ranks
from rollmesh_trainer.shard import Kind, Objective, clip


class FsdpShard:
    reports_scores = True

    def __init__(self, ranks: Ranks, config: RunConfig, dtype: torch.dtype) -> None:
        self.data_rank = ranks.rank
        self._ranks = ranks
        self._dtype = dtype
        self._max_grad_norm = config.optimizer.max_grad_norm
        self._model = model = FsdpModel(config.model.source, ranks, dtype, "policy")
        self.whole_model = model.whole_model
        self.constants = model.constants
        self.shapes = model.shapes
        self.parameters = model.parameters
        self.packs = model.policy.packs
        self._routers = Routers(model.policy.model) if config.algorithm.routing_replay else None
        if config.trainer.recompute:
            model.recompute_layers()

        # AdamW passes over a parameter that has no gradient, but a zero gradient still moves it
        # by its momentum. With all of them allocated, skipping a flat group changes nothing.
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        if ranks.size == 1 and ranks.device.type == "cpu":
            model.policy.use_sparse_gradients()
        self._gradient_is_zero = True
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=config.optimizer.weight_decay, fused=True
        )

    def load_anchor(self, source: str, role: Role) -> Anchor:
        return FsdpAnchor(source, self._ranks, self._dtype, role)

    def run(self, batches: Sequence[MicroBatch], objective: Objective, *, backward: bool) -> None:
        policy = self._model.policy

        def loss_of(batch: MicroBatch) -> Tensor:
            return objective(batch, policy.features(batch.tree), policy.head)

        self._gradient_is_zero &= not backward
        self._model.follow_masters()
        for batch in batches:
            with self._routers.replaying(batch.experts) if self._routers else nullcontext():
                loss = self._model.compute(partial(loss_of, batch))
                if backward:
                    loss.backward()
            self._model.put_away()

    def zero_gradient(self) -> None:
        if not self._gradient_is_zero:
            self._optimizer.zero_grad(set_to_none=False)
        self._gradient_is_zero = True

    def step(self, learning_rate: float) -> float:
        norm = 0.0
        if not self._gradient_is_zero:
            gradients = [local(p.grad) for p in self.parameters.values() if p.grad is not None]
            norm = clip(gradients, gradients, self._max_grad_norm, self._ranks)
            if not math.isfinite(norm):
                return norm
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        return norm

    def pieces(self, kind: Kind) -> list[Piece]:
        return self._model.pieces(lambda p: p if kind == "weights" else self._state(p)[kind])

    def resume(self, optimizer_steps: int) -> None:
        for parameter in self.parameters.values():
            self._state(parameter)["step"].fill_(optimizer_steps)

    def _state(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self._optimizer.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=self._ranks.device)
            state["exp_avg"], state["exp_avg_sq"] = map(torch.zeros_like, (parameter, parameter))
        return state
