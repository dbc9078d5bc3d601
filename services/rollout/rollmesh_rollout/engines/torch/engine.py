"""Runs the batch on a thread of its own, behind the `Engine` protocol."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

import numpy as np
import psutil
import torch

from rollmesh.errors import InputError, Internal, InvalidArgument, Stuck, first_line
from rollmesh.generation.routed_experts import RoutingShape
from rollmesh.generation.settings import Sampling
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.cpu.openmp import release_openmp_threads
from rollmesh.models.loading import use_device
from rollmesh.models.routing_replay import RoutingReplay, Unroutable
from rollmesh.models.tensors import as_tensor, digest_of
from rollmesh.utils.aio import Observable
from rollmesh.v1 import generation_pb2, weights_pb2
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import parts, require_shapes
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.stop_conditions import Vocabulary
from rollmesh_rollout.engines.torch.model_runner import ModelRunner, NewPrompt, PlainRunner
from rollmesh_rollout.engines.torch.packed_runner import PackedRunner
from rollmesh_rollout.engines.torch.scheduler import Request, Scheduler
from rollmesh_rollout.engines.torch.weights import EngineWeights

log = logging.getLogger(__name__)

T = TypeVar("T")

# Of free memory. The cache keeps room to grow, so it can take about twice what it holds.
_CACHE_SHARE = 0.3
# Of the cache's capacity, and on top of it: what is kept for the later turns of conversations.
_PREFIX_SHARE = 0.5


class TorchEngine:
    """Steps and swaps take turns on one thread, so a swap always falls between two steps."""

    def __init__(
        self,
        policy: CausalLM,
        vocabulary: Vocabulary,
        max_samples: int,
        *,
        engines_on_device: int = 1,
        timeout_s: float | None = None,
    ) -> None:
        self._timeout_s = timeout_s
        capacity = _cache_capacity(policy) // engines_on_device
        self._routers: RoutingReplay | None = None
        try:
            self._routers = RoutingReplay(policy.model)
        except Unroutable as error:
            self._routing_obstacle = error.obstacle
        digest = digest_of(policy.parameters, policy.model.dtype)
        self._parameters = EngineWeights(policy)
        decoder = _make_decoder(policy, int(capacity * _PREFIX_SHARE))
        self._batch = Scheduler(decoder, self._routers, vocabulary, max_samples, capacity)
        self._weights = generation_pb2.WeightsId(version=0, digest=digest)
        self.serving = Observable(generation_pb2.WeightsId())
        release_openmp_threads()
        self._thread = ThreadPoolExecutor(1, "engine", use_device, (policy.device,))
        self._has_work = asyncio.Event()
        self._outputs: dict[Request, asyncio.Queue[list[Chunk] | Internal]] = {}

    @property
    def digest(self) -> str:
        return self._weights.digest

    def require_routing(self) -> RoutingShape:
        if self._routers is None:
            raise InvalidArgument(f"record_experts: {self._routing_obstacle}")
        return self._routers.shape

    async def run(self) -> NoReturn:
        while True:
            if self._batch.is_idle:
                self._has_work.clear()
                await self._has_work.wait()
            try:
                async with asyncio.timeout(self._timeout_s):
                    outputs = await self._on_thread(self._step)
            except TimeoutError:
                limit = f"rollout.engine_timeout_s ({self._timeout_s:g} s)"
                raise Stuck(f"the engine sampled nothing within {limit}") from None
            for job, output in outputs.items():
                if job in self._outputs:
                    self._outputs[job].put_nowait(output)

    async def generate(
        self,
        prompt: Sequence[int],
        seeds: Sequence[int],
        sampling: Sampling,
        record_supports: bool,
        experts_from: int | None = None,
        *,
        shares_prefix: bool = False,
    ) -> AsyncGenerator[list[Chunk], None]:
        if experts_from is not None:
            self.require_routing()
        streams = [np.random.default_rng(seed) for seed in seeds]
        job = Request(prompt, streams, sampling, record_supports, experts_from, shares_prefix)
        outputs = self._outputs[job] = asyncio.Queue()
        self._batch.add(job)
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
            job.is_abandoned = True
            del self._outputs[job]

    async def load_weights(
        self,
        weights: generation_pb2.WeightsId,
        manifest: weights_pb2.Manifest,
        buffer: WeightBuffer,
    ) -> None:
        require_shapes(manifest, self._parameters.shapes)

        def swap() -> None:
            self._batch.forget_prefixes()
            for info, data in parts(manifest, buffer):
                self._parameters.load(info.name, as_tensor(info, data))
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
            return dict(self._batch.step(self._weights))
        except (RuntimeError, FloatingPointError, MemoryError) as error:
            # Out of memory, most likely. The jobs that wait may still fit.
            log.exception("a step of the engine failed")
            cause = f"the engine failed: {first_line(error)}"
            return {job: Internal(cause) for job in self._batch.drop_running()}

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


@torch.inference_mode()
def _make_decoder(policy: CausalLM, prefix_tokens: int) -> ModelRunner:
    if policy.supports_packing:
        return PackedRunner(policy, prefix_tokens)
    decoder = PlainRunner(policy)
    try:
        decoder.advance([], [], [NewPrompt([1, 2])])
        decoder.advance([0, 0], [3, 4], [])
    except Exception as error:
        raise InputError(
            f"model.name: the torch engine cannot decode this model: {first_line(error)}"
        ) from error
    decoder.clear()
    return decoder


def _cache_capacity(policy: CausalLM) -> int:
    if policy.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(policy.device)
    else:
        free_bytes = psutil.virtual_memory().available
    return int(free_bytes * _CACHE_SHARE) // max(policy.cache_bytes_per_token, 1)
