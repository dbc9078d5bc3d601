"""Runs any optimizer of the registry on one rank's share of the parameters."""

import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollmesh.config.sections.optimizer import OptimizerSection
from rollmesh_trainer.distributed.comm import Ranks


class ShardedOptimizer:
    """The `torch.optim` optimizer that the config names, with state that a checkpoint can fill.

    An elementwise one sees this rank's slices as plain tensors, and has an instance for each
    bucket, so that threads can share an update. Any other has one instance, and sees the
    parameters themselves, which on several ranks are DTensors.
    """

    def __init__(self, buckets: Sequence[Mapping[str, Tensor]], settings: OptimizerSection) -> None:
        spec = settings.spec
        build = pkgutil.resolve_name(spec.build)
        parameters = {name: tensor for bucket in buckets for name, tensor in bucket.items()}
        groups = [parameters]
        # Each slice, with the parameter that has its gradient.
        self._slices: list[tuple[Tensor, Tensor]] = []
        if spec.is_elementwise:
            groups = [{n: local(p) for n, p in b.items() if local(p).numel()} for b in buckets]
            self._slices = [(own, parameters[n]) for group in groups for n, own in group.items()]
        self._optimizers: list[torch.optim.Optimizer] = []
        self._states: dict[str, dict[str, Tensor]] = {}
        for group in filter(None, groups):
            self._optimizers.append(optimizer := build(group, settings))
            for name, tensor in group.items():
                state = self._states[name] = optimizer.state[tensor]
                # torch would allocate it in the first step. `build` may have, where it varies.
                if not state:
                    state |= {key: torch.zeros_like(tensor) for key in spec.state}
                state["step"] = torch.zeros((), device=tensor.device)

    def state(self, key: str) -> dict[str, Tensor]:
        """One kind of state, such as `exp_avg`, by the name of its parameter."""
        return {name: state[key] for name, state in self._states.items() if key in state}

    def set_step_count(self, steps: int) -> None:
        for count in self.state("step").values():
            count.fill_(steps)

    def updates(self, learning_rate: float) -> list[Callable[[], object]]:
        """The jobs that make up one optimizer step. They may run in any order, on any thread."""
        for own, parameter in self._slices:
            own.grad = local(parameter.grad)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
        return [optimizer.step for optimizer in self._optimizers]


def clip_gradients(
    gradients: list[Tensor], counted: list[Tensor], max_norm: float, ranks: Ranks
) -> float:
    """Clip to a norm over all ranks, and return the norm from before.

    `counted` is `gradients` without the replicas that another rank counts.
    """
    total = torch.nn.utils.get_total_norm(counted).to(ranks.device)
    if ranks.size > 1:
        total = total.square()
        torch.distributed.all_reduce(total)
        total = total.sqrt()
    if gradients and max_norm < (norm := float(total)) < math.inf:
        torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
    return float(total)


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or all of a plain tensor, as a view outside autograd."""
    own: Tensor = tensor.detach()
    return own.to_local() if hasattr(own, "to_local") else own
