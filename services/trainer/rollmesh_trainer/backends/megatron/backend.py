"""One rank of Megatron-Core, with its distributed optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rollmesh.config.resolve import RunConfig
from rollmesh_trainer.backends.base import Kind, Objective, clip
from rollmesh_trainer.backends.frozen_model import FrozenModel, Role
from rollmesh_trainer.backends.megatron.frozen_model import MegatronFrozenModel
from rollmesh_trainer.backends.megatron.hf_bridge import place
from rollmesh_trainer.backends.megatron.loading import MetaModel
from rollmesh_trainer.batching.micro_batch import MicroBatch
from rollmesh_trainer.checkpoint.shards import TensorShard, cut, matrix_shape
from rollmesh_trainer.distributed.comm import Ranks


class MegatronBackend:
    supports_packing = True
    whole_model = None

    def __init__(self, ranks: Ranks, config: RunConfig, dtype: torch.dtype) -> None:
        settings = config.trainer
        if ranks.device.type == "cpu":
            from rollmesh_trainer.backends.megatron import cpu_shims

            cpu_shims.install()
        if parallel_state.model_parallel_is_initialized():
            parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            settings.tensor_parallel,
            settings.pipeline_parallel,
            expert_model_parallel_size=settings.expert_parallel,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.data_rank: int = parallel_state.get_data_parallel_rank()
        self.reports_scores: bool = (
            parallel_state.is_pipeline_last_stage()
            and parallel_state.get_tensor_model_parallel_rank() == 0
        )
        self._ranks = ranks
        self._settings = settings
        self._dtype = dtype
        self._max_grad_norm = config.optimizer.max_grad_norm

        outline = MetaModel.of(config.model.source)
        self.shapes = outline.shapes
        self.constants: dict[str, Tensor] = {}
        self._model = outline.build(settings, dtype, ranks.device)
        for name, parameter in self._model.named_parameters():
            # Without expert parallelism Megatron takes experts for dense weights, and would not
            # add up the gradients that they get on different tensor-parallel ranks.
            vars(parameter)["allreduce"] = ".experts." not in name
            # Zeros that take no memory, since Megatron is about to copy them into its own buffer.
            # The padding of the vocabulary keeps them.
            parameter.data = torch.zeros((), dtype=dtype, device=ranks.device).expand_as(parameter)
        self._places = {
            parameter: place(name, tuple(parameter.shape), self._model, outline.architecture)
            for name, parameter in self._model.named_parameters()
        }

        buffers = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        self._replica = DistributedDataParallel(self._model.config, buffers, self._model)
        self._optimizer = _make_optimizer(self._replica, config, dtype, ranks)
        self._parts = [p for p in self._optimizer.chained_optimizers if not p.is_stub_optimizer]
        outline.files.fill(self.shards("weights"))
        self._spread_weights()

    def load_frozen_model(self, source: str, role: Role) -> FrozenModel:
        return MegatronFrozenModel(source, self._settings, self._dtype, self._ranks.device)

    def run(self, batches: Sequence[MicroBatch], objective: Objective, *, backward: bool) -> None:
        def loss_of(batch: MicroBatch, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
            loss = objective(batch, output[:, 0], self._model.head())
            return loss, torch.zeros((), dtype=torch.int, device=loss.device), {}

        def forward(queue: Iterator[MicroBatch], replica: Any) -> tuple[Tensor, Callable[..., Any]]:
            batch = next(queue)
            return replica(batch.tree, batch.experts), partial(loss_of, batch)

        try:
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[self._replica],
                num_microbatches=len(batches),
                seq_length=1,
                micro_batch_size=1,
                forward_only=not backward,
            )
        finally:
            self._model.passes.clear()

    def zero_gradient(self) -> None:
        self._replica.zero_grad_buffer()
        self._optimizer.zero_grad()

    def step(self, learning_rate: float) -> float:
        # Not the optimizer's `step`, which in bfloat16 would apply a gradient that is not finite.
        self._optimizer.prepare_grads()
        gradients = [master.grad for _, _, master in self._masters() if master.grad is not None]
        own = [
            m.grad for _, p, m in self._masters() if m.grad is not None and not self._places[p][1]
        ]
        if not math.isfinite(norm := clip(gradients, own, self._max_grad_norm, self._ranks)):
            return norm
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = learning_rate
        self._optimizer.step_with_ready_grads()
        return norm

    def shards(self, kind: Kind) -> list[TensorShard]:
        shards: list[TensorShard] = []
        for part, parameter, master in self._masters():
            flat = master if kind == "weights" else _state(part.optimizer, master)[kind]
            bands, is_replica = self._places[parameter]
            start = part._get_model_param_range_map(parameter)["param"].start
            shards += cut(
                bands, matrix_shape(parameter.shape)[1], flat.detach(), start, is_replica=is_replica
            )
        return shards

    def resume(self, optimizer_steps: int) -> None:
        for part, _, master in self._masters():
            if "step" in (state := _state(part.optimizer, master)):
                state["step"].fill_(optimizer_steps)
            else:
                for group in part.optimizer.param_groups:
                    group["step"] = optimizer_steps
        self._spread_weights()

    def _masters(self) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Each parameter of which this rank has a part, and that part's float32 master."""
        for part in self._parts:
            for parameter, (group, index) in part.model_param_group_index_map.items():
                yield part, parameter, part.optimizer.param_groups[group]["params"][index]

    @torch.no_grad()
    def _spread_weights(self) -> None:
        for part in self._parts:
            part._copy_main_params_to_model_params()
        self._replica.start_param_sync(force_sync=True)


def _state(optimizer: Any, master: Tensor) -> dict[str, Tensor]:
    state: dict[str, Tensor] = optimizer.state[master]
    if not state:
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(master), torch.zeros_like(master)
        # Transformer Engine's Adam counts steps in each group, and torch's in each parameter.
        if isinstance(optimizer, torch.optim.AdamW):
            state["step"] = torch.zeros((), device=master.device)
    return state


def _make_optimizer(replica: Any, config: RunConfig, dtype: torch.dtype, ranks: Ranks) -> Any:
    settings = OptimizerConfig(
        lr=config.optimizer.lr,
        weight_decay=config.optimizer.weight_decay,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        use_distributed_optimizer=True,
    )
    with _gathering_as_json(ranks):
        optimizer = get_megatron_optimizer(
            settings, [replica], config_overrides={}, use_gloo_process_groups=False
        )
    for part in optimizer.chained_optimizers:
        for group in () if part.is_stub_optimizer else part.optimizer.param_groups:
            # The faster path of torch's AdamW, which Megatron does not ask for.
            if isinstance(part.optimizer, torch.optim.AdamW):
                group["fused"] = True
    return optimizer


@contextmanager
def _gathering_as_json(ranks: Ranks) -> Iterator[None]:
    """The ranks compare the keys of their parameter groups, which Megatron would pickle."""

    def all_gather(gathered: list[Any], own: Any) -> None:
        everyones = ranks.broadcast_json(ranks.gather_json(own))
        gathered[:] = [[tuple(key) for key in keys] for keys in everyones]

    original = dist.all_gather_object
    vars(dist)["all_gather_object"] = all_gather
    try:
        yield
    finally:
        vars(dist)["all_gather_object"] = original
