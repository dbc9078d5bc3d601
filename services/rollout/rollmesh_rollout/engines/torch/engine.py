"""The `torch` engine, which runs its scheduler on a thread of its own."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

import numpy as np
import psutil
import torch

from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, Internal, InvalidArgument, StuckThread, first_line
from rollmesh.generation.model_input import ModelInput
from rollmesh.generation.routed_experts import RoutingShape
from rollmesh.generation.settings import Sampling
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.cpu.openmp import release_openmp_threads
from rollmesh.models.loading import compute_dtype, load_model, pick_device, use_device
from rollmesh.models.routing_replay import RoutingReplay, Unroutable
from rollmesh.models.tensors import as_tensor, digest_of
from rollmesh.utils.aio import Observable
from rollmesh.v1 import generation_pb2, weights_pb2
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import parts, require_shapes
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.stop_conditions import Vocabulary
from rollmesh_rollout.engines.torch.model_runner import ModelRunner, PlainRunner, Prefill
from rollmesh_rollout.engines.torch.packed_runner import PackedRunner
from rollmesh_rollout.engines.torch.scheduler import Request, Scheduler
from rollmesh_rollout.engines.torch.weights import EngineWeights

log = logging.getLogger(__name__)

T = TypeVar("T")

# Of free memory. The cache keeps room to grow, so it can take about twice what it holds.
_CACHE_SHARE = 0.3
# Of the cache's capacity, and on top of it: the prefix cache, for later turns of conversations.
_PREFIX_SHARE = 0.5
_CPU_BATCH_SAMPLES = 32


class TorchEngine:
    """An `Engine` in this process. Steps and weight swaps take turns on one thread."""

    def __init__(
        self,
        causal_lm: CausalLM,
        vocabulary: Vocabulary,
        max_samples: int,
        *,
        engines_on_device: int = 1,
        timeout_s: float | None = None,
    ) -> None:
        self.is_float32 = causal_lm.model.dtype == torch.float32
        self._timeout_s = timeout_s
        capacity = _cache_capacity(causal_lm) // engines_on_device
        self._routing: RoutingReplay | None = None
        try:
            self._routing = RoutingReplay(causal_lm.model)
        except Unroutable as error:
            self._routing_obstacle = error.obstacle
        digest = digest_of(causal_lm.parameters, causal_lm.model.dtype)
        self._engine_weights = EngineWeights(causal_lm)
        runner = _make_runner(causal_lm, int(capacity * _PREFIX_SHARE))
        self._scheduler = Scheduler(runner, self._routing, vocabulary, max_samples, capacity)
        self._weights = generation_pb2.WeightsId(version=0, digest=digest)
        self.serving = Observable(generation_pb2.WeightsId())
        release_openmp_threads()
        self._thread = ThreadPoolExecutor(1, "engine", use_device, (causal_lm.device,))
        self._has_work = asyncio.Event()
        self._outputs: dict[Request, asyncio.Queue[list[Chunk] | Internal]] = {}

    @property
    def digest(self) -> str:
        return self._weights.digest

    def require_routing(self) -> RoutingShape:
        if self._routing is None:
            raise InvalidArgument(f"record_experts: {self._routing_obstacle}")
        return self._routing.shape

    async def run(self) -> NoReturn:
        while True:
            if self._scheduler.is_idle:
                self._has_work.clear()
                await self._has_work.wait()
            try:
                async with asyncio.timeout(self._timeout_s):
                    outputs = await self._on_thread(self._step)
            except TimeoutError:
                limit = f"rollout.engine_timeout_s ({self._timeout_s:g} s)"
                raise StuckThread(f"the engine sampled nothing within {limit}") from None
            for request, output in outputs.items():
                if request in self._outputs:
                    self._outputs[request].put_nowait(output)

    async def generate(
        self,
        prompt: ModelInput,
        seeds: Sequence[int],
        sampling: Sampling,
        record_supports: bool,
        experts_from: int | None = None,
        *,
        shares_prefix: bool = False,
    ) -> AsyncGenerator[list[Chunk], None]:
        if experts_from is not None:
            self.require_routing()
        rngs = [np.random.default_rng(seed) for seed in seeds]
        request = Request(prompt, rngs, sampling, record_supports, experts_from, shares_prefix)
        outputs = self._outputs[request] = asyncio.Queue()
        self._scheduler.add(request)
        self._has_work.set()
        unfinished = len(seeds)
        try:
            while unfinished:
                output = await outputs.get()
                if isinstance(output, Internal):
                    raise output
                unfinished -= sum(bool(chunk.finish_reason) for chunk in output)
                yield output
        finally:
            request.is_abandoned = True
            del self._outputs[request]

    async def load_weights(
        self,
        weights: generation_pb2.WeightsId,
        manifest: weights_pb2.Manifest,
        buffer: WeightBuffer,
    ) -> None:
        require_shapes(manifest, self._engine_weights.shapes)

        def swap() -> None:
            self._scheduler.reset_prefix_cache()
            for info, data in parts(manifest, buffer):
                self._engine_weights.load(info.name, as_tensor(info, data))
            self._weights = weights

        await self._on_thread(swap)
        self.serving.set(weights)

    async def rename_weights(self, weights: generation_pb2.WeightsId) -> None:
        def rename() -> None:
            self._weights = weights

        await self._on_thread(rename)
        self.serving.set(weights)

    @torch.inference_mode()
    def _step(self) -> dict[Request, list[Chunk] | Internal]:
        try:
            return dict(self._scheduler.step(self._weights))
        except (RuntimeError, FloatingPointError, MemoryError) as error:
            # Out of memory, most likely. The requests that wait may still fit.
            log.exception("a step of the engine failed")
            cause = f"the engine failed: {first_line(error)}"
            return {request: Internal(cause) for request in self._scheduler.drop_running()}

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def make_engine(config: RunConfig, tokenizer: Tokenizer, worker_index: int) -> TorchEngine:
    """The registry's factory for `torch`."""
    device = pick_device(config.rollout.gpus, worker_index)
    dtype = compute_dtype(config.model.dtype, device)
    causal_lm = CausalLM(load_model(config.model.source, dtype, device))
    log.info("sampling in %s on %s, with %d threads", dtype, device, torch.get_num_threads())
    max_samples = config.rollout.max_batch_samples
    if device.type == "cpu":
        # A wider batch is hardly faster there, and would hold up the step that is due first.
        step_samples = config.run.groups_per_step * config.sampling.group_size
        max_samples = min(max_samples, max(step_samples, _CPU_BATCH_SAMPLES))
    return TorchEngine(
        causal_lm,
        tokenizer,
        max_samples,
        engines_on_device=math.ceil(config.rollout.workers / len(config.rollout.gpus or [device])),
        timeout_s=config.rollout.engine_timeout_s,
    )


@torch.inference_mode()
def _make_runner(causal_lm: CausalLM, prefix_tokens: int) -> ModelRunner:
    if causal_lm.supports_packing:
        return PackedRunner(causal_lm, prefix_tokens)
    runner = PlainRunner(causal_lm)
    try:
        runner.advance([], [], [Prefill(ModelInput([1, 2]))])
        runner.advance([0, 0], [3, 4], [])
    except Exception as error:
        raise InputError(
            f"model.name: the torch engine cannot decode this model: {first_line(error)}"
        ) from error
    runner.clear()
    return runner


def _cache_capacity(causal_lm: CausalLM) -> int:
    if causal_lm.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(causal_lm.device)
    else:
        free_bytes = psutil.virtual_memory().available
    return int(free_bytes * _CACHE_SHARE) // max(causal_lm.cache_bytes_per_token, 1)
