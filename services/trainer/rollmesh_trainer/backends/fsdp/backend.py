"""The `fsdp` back end: a transformers model and torch's AdamW."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rollmesh.config.resolve import RunConfig
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh.weights.buckets import in_buckets
from rollmesh_trainer.backends.base import Kind, Objective, clip
from rollmesh_trainer.backends.frozen_model import FrozenModel, Role
from rollmesh_trainer.backends.fsdp.model import FsdpFrozenModel, FsdpModel, local
from rollmesh_trainer.batching.micro_batch import MicroBatch
from rollmesh_trainer.checkpoint.shards import TensorShard
from rollmesh_trainer.distributed.comm import Ranks

# The parts of the parameters that two threads can share out.
_PORTIONS = 8
# torch's defaults.
_ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_ADAMW |= {"amsgrad": False, "maximize": False, "fused": True}


class FsdpBackend:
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
        self.supports_packing = model.policy.supports_packing
        self._routers = (
            RoutingReplay(model.policy.model) if config.algorithm.routing_replay else None
        )
        if config.trainer.recompute:
            model.recompute_layers()

        if ranks.size == 1 and ranks.device.type == "cpu":
            model.policy.use_sparse_gradients()
        self._gradient_is_zero = True
        self._weight_decay = config.optimizer.weight_decay
        self._states: dict[Tensor, dict[str, Tensor]] = {}
        sizes = [(p, local(p).nbytes) for p in self.parameters.values() if local(p).numel()]
        self._portions = list(in_buckets(sizes, sum(size for _, size in sizes) // _PORTIONS))

    def load_frozen_model(self, source: str, role: Role) -> FrozenModel:
        return FsdpFrozenModel(source, self._ranks, self._dtype, role)

    def run(self, batches: Sequence[MicroBatch], objective: Objective, *, backward: bool) -> None:
        policy = self._model.policy

        def loss_of(batch: MicroBatch) -> Tensor:
            return objective(batch, policy.hidden_states(batch.tree), policy.head)

        self._gradient_is_zero &= not backward
        self._model.refresh_compute_weights()
        if backward and policy.lean:
            self._run_lean(batches, objective)
            return
        for batch in batches:
            with self._routers.replaying(batch.experts) if self._routers else nullcontext():
                loss = self._model.compute(partial(loss_of, batch))
                if backward:
                    loss.backward()
            self._model.reshard_parameters()

    def _run_lean(self, batches: Sequence[MicroBatch], objective: Objective) -> None:
        """A micro-batch's forward pass runs beside the backward pass of the one before."""
        policy, overlap = self._model.policy, self._model.overlap
        upcoming = overlap.ahead(partial(policy.hidden_states, batches[0].tree))
        for batch, following in zip_longest(batches, batches[1:]):
            hidden_states = upcoming()
            # Two graphs, since autograd's order within one would depend on the threads' history.
            cut = hidden_states.detach().requires_grad_()
            self._model.compute(partial(objective, batch, cut, policy.head)).backward()
            if following:
                upcoming = overlap.ahead(partial(policy.hidden_states, following.tree))
            try:
                hidden_states.backward(cut.grad)
            finally:
                overlap.finish()

    def zero_gradient(self) -> None:
        # Every parameter has one, since even a zero gradient moves it by its momentum. So
        # skipping a flat group changes nothing.
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if not self._gradient_is_zero:
            self._in_portions(lambda portion: torch._foreach_zero_(_gradients(portion)))
        self._gradient_is_zero = True

    def step(self, learning_rate: float) -> float:
        norm = 0.0
        if not self._gradient_is_zero:
            gradients = _gradients(self.parameters.values())
            norm = clip(gradients, gradients, self._max_grad_norm, self._ranks)
            if not math.isfinite(norm):
                return norm
        self._in_portions(partial(self._update, learning_rate))
        return norm

    def shards(self, kind: Kind) -> list[TensorShard]:
        return self._model.shards(lambda p: p if kind == "weights" else self._state(p)[kind])

    def resume(self, optimizer_steps: int) -> None:
        for parameter in self.parameters.values():
            self._state(parameter)["step"].fill_(optimizer_steps)

    def _in_portions(self, work: Callable[[list[Tensor]], None]) -> None:
        for portion in self._portions:
            self._model.overlap.do(partial(work, portion))
        self._model.overlap.finish()

    def _update(self, learning_rate: float, portion: list[Tensor]) -> None:
        states = [self._state(parameter) for parameter in portion]
        adamw(
            [local(parameter) for parameter in portion],
            _gradients(portion),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=learning_rate,
            weight_decay=self._weight_decay,
            **_ADAMW,
        )

    def _state(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter not in self._states:
            self._states[parameter] = {
                "step": torch.zeros((), device=self._ranks.device),
                "exp_avg": torch.zeros_like(local(parameter)),
                "exp_avg_sq": torch.zeros_like(local(parameter)),
            }
        return self._states[parameter]


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters]
