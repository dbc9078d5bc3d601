"""The `torch` engine, which runs its scheduler on a thread of its own."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import (
    InputError,
    Internal,
    InvalidArgument,
    StatusError,
    StuckThread,
    first_line,
)
from rollmesh.generation.model_input import ModelInput
from rollmesh.generation.routed_experts import RoutingShape
from rollmesh.generation.settings import Sampling
from rollmesh.memory.gpu import device_bytes
from rollmesh.memory.settings import choose_settings
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.cpu.openmp import release_openmp_threads
from rollmesh.models.loading import compute_dtype, load_model, pick_device, use_device
from rollmesh.models.lora import LoraAdapter, base_digest
from rollmesh.models.routing_replay import RoutingReplay, Unroutable
from rollmesh.models.tensors import as_tensor, digest_of
from rollmesh.telemetry.logs import fields
from rollmesh.utils.aio import Observable
from rollmesh.utils.host_memory import available_bytes
from rollmesh.v1 import generation_pb2, weights_pb2
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import parts, require_shapes
from rollmesh_rollout.engines.base import Chunk, Guide
from rollmesh_rollout.engines.stop_conditions import Vocabulary
from rollmesh_rollout.engines.torch.branches import Request
from rollmesh_rollout.engines.torch.cpu.llama import llama_passes
from rollmesh_rollout.engines.torch.cuda.probes import proven_passes
from rollmesh_rollout.engines.torch.model_runner import ModelRunner, PlainRunner, Prefill
from rollmesh_rollout.engines.torch.packed_runner import PackedRunner
from rollmesh_rollout.engines.torch.scheduler import Results, Scheduler
from rollmesh_rollout.engines.torch.weights import EngineWeights, Products

log = logging.getLogger(__name__)

T = TypeVar("T")

# Without a budget, the cache takes this share of the free memory, up to so many tokens.
_CACHE_SHARE = 0.4
_MOST_CACHE_TOKENS = 2**22
_MOST_CACHE_SHARE = 0.9
# In one step. More would delay the rows that are decoding, for little gain in speed.
_PREFILL_TOKENS = {"cpu": 2048, "cuda": 8192}
_CPU_BATCH_SAMPLES = 32
# So many rows double the time of an empty step. The GPU's figure is an estimate.
_STEP_ROWS = {"cpu": 10, "cuda": 32}
# In a row, with no wait for the device in between. A new request waits for all of them.
_MOST_STEPS = {"cpu": 1, "cuda": 16}


class TorchEngine:
    """An `Engine` in this process. Steps and weight swaps take turns on one thread.

    `cache_tokens` is the budget of its KV cache, which includes the prefix cache. With
    `stages_weights`, a GPU has room for a second version, and takes it in while it samples.
    `base` is the `base_digest` of a model with an adapter.
    """

    def __init__(
        self,
        causal_lm: CausalLM,
        vocabulary: Vocabulary,
        max_samples: int,
        *,
        cache_tokens: int | None = None,
        stages_weights: bool = False,
        timeout_s: float | None = None,
        base: str = "",
        float32_head: bool = False,
        speculates: bool = False,
    ) -> None:
        self._base = base
        self.is_float32 = causal_lm.model.dtype == torch.float32
        self._timeout_s = timeout_s
        self._device = causal_lm.device
        is_staged = stages_weights and self._device.type == "cuda"
        self._staging = torch.cuda.Stream(self._device) if is_staged else None
        cache_tokens = cache_tokens or _spare_tokens(causal_lm)
        self._routing: RoutingReplay | None = None
        try:
            self._routing = RoutingReplay(causal_lm.model)
        except Unroutable as error:
            self._routing_obstacle = error.obstacle
        # Even an adapter's first version is fetched, which checks the base.
        digest = "" if base else digest_of(causal_lm.parameters, causal_lm.model.dtype)
        self._engine_weights = EngineWeights(causal_lm, float32_head=float32_head)
        products = self._engine_weights.products
        runner = _make_runner(causal_lm, self._routing, max_samples, cache_tokens, products)
        self._scheduler = Scheduler(
            runner,
            self._routing,
            vocabulary,
            max_samples,
            prefill_tokens=_PREFILL_TOKENS[self._device.type],
            step_rows=_STEP_ROWS[self._device.type] * speculates,
            most_steps=_MOST_STEPS[self._device.type],
        )
        self._weights = generation_pb2.WeightsId(version=0, digest=digest)
        self.serving = Observable(generation_pb2.WeightsId())
        release_openmp_threads()
        self._thread = ThreadPoolExecutor(1, "engine", use_device, (causal_lm.device,))
        self._has_work = asyncio.Event()
        self._is_asleep = False
        # Whether a step has succeeded since the cache was last freed.
        self._has_stepped = False
        self._outputs: dict[Request, asyncio.Queue[list[Chunk] | StatusError]] = {}

    @property
    def digest(self) -> str:
        return self._weights.digest

    def require_routing(self) -> RoutingShape:
        if self._routing is None:
            raise InvalidArgument(f"record_experts: {self._routing_obstacle}")
        return self._routing.shape

    async def run(self) -> NoReturn:
        while True:
            while self._is_asleep or self._scheduler.is_idle:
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

    def generate(
        self,
        prompt: ModelInput,
        seeds: Sequence[int],
        sampling: Sampling,
        record_supports: bool,
        experts_from: int | None = None,
        *,
        shares_prefix: bool = False,
    ) -> AsyncGenerator[list[Chunk], None]:
        rngs = [np.random.default_rng(seed) for seed in seeds]
        request = Request(prompt, rngs, sampling, record_supports, experts_from, shares_prefix)
        return self._stream(request)

    def generate_guided(
        self,
        prompt: ModelInput,
        seed: int,
        sampling: Sampling,
        record_supports: bool,
        experts_from: int | None,
        guide: Guide,
    ) -> AsyncGenerator[list[Chunk], None]:
        rngs = [np.random.default_rng(seed)]
        request = Request(prompt, rngs, sampling, record_supports, experts_from, True, guide)
        return self._stream(request)

    async def _stream(self, request: Request) -> AsyncGenerator[list[Chunk], None]:
        if request.experts_from is not None:
            self.require_routing()
        outputs = self._outputs[request] = asyncio.Queue()
        self._scheduler.add(request)
        self._has_work.set()
        unfinished = len(request.rngs)
        try:
            while unfinished:
                output = await outputs.get()
                if isinstance(output, StatusError):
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
        require_shapes(manifest, self._engine_weights.shapes, self._base)

        tensors: Iterable[tuple[str, Tensor]] = (
            (info.name, as_tensor(info, data)) for info, data in parts(manifest, buffer)
        )
        if self._staging is not None:
            tensors = await asyncio.to_thread(self._staged, tensors)

        def swap() -> None:
            started = time.monotonic()
            self._scheduler.reset_prefix_cache()
            for name, values in tensors:
                self._engine_weights.load(name, values)
            if self._staging is not None:
                # The other stream may use the staged tensors' memory as soon as they are freed.
                torch.cuda.synchronize()
            self._weights = weights
            seconds = round(time.monotonic() - started, 3)
            log.info("paused for weights", extra=fields(version=weights.version, seconds=seconds))

        await self._on_thread(swap)
        self.serving.set(weights)

    async def rename_weights(self, weights: generation_pb2.WeightsId) -> None:
        def rename() -> None:
            self._weights = weights

        await self._on_thread(rename)
        self.serving.set(weights)

    async def sleep(self) -> None:
        def free() -> None:
            self._scheduler.evict_all()
            self._has_stepped = False
            if self._device.type == "cuda":
                torch.cuda.empty_cache()

        self._is_asleep = True
        await self._on_thread(free)

    async def wake(self) -> None:
        self._is_asleep = False
        self._has_work.set()

    def _staged(self, tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """Copies on the device, made on a stream that does not hold up the steps."""
        use_device(self._device)
        with torch.cuda.stream(self._staging):
            return [(name, values.to(self._device)) for name, values in tensors]

    @torch.inference_mode()
    def _step(self) -> Results:
        try:
            results = self._scheduler.step(self._weights)
        except (RuntimeError, FloatingPointError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError) and not self._has_stepped:
                # The device has no room for the cache itself, so no request would fare better.
                raise
            log.exception("a step of the engine failed")
            self._has_stepped = False
            cause = f"the engine failed: {first_line(error)}"
            return {request: Internal(cause) for request in self._scheduler.drop_running()}
        self._has_stepped = True
        return results

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def make_engine(config: RunConfig, tokenizer: Tokenizer, worker_index: int) -> TorchEngine:
    """The registry's factory for `torch`."""
    device = pick_device(config.rollout.gpus, worker_index)
    dtype = compute_dtype(config.model.dtype, device)
    trusts = config.model.trust_remote_code
    model = load_model(config.model.source, dtype, device, trust_remote_code=trusts)
    if config.lora:
        LoraAdapter(model, config, dtype)
    options, with_tower = config.model.processor_kwargs, config.model.train_vision
    causal_lm = CausalLM(model, processor_kwargs=options, with_tower=with_tower)
    log.info("sampling in %s on %s, with %d threads", dtype, device, torch.get_num_threads())
    max_samples = config.rollout.max_batch_samples
    if device.type == "cpu":
        # A wider batch is hardly faster there, and would hold up the step that is due first.
        step_samples = config.run.groups_per_step * config.sampling.group_size
        max_samples = min(max_samples, max(step_samples, _CPU_BATCH_SAMPLES))
    settings = choose_settings(config, device_bytes(device))
    cache_tokens = settings.cache_tokens or _spare_tokens(causal_lm) // config.rollout.workers
    if device.type == "cuda" and not config.rollout.cache_tokens:
        # The plan does not know of other programs on the GPU.
        cache_tokens = min(cache_tokens, _spare_tokens(causal_lm, _MOST_CACHE_SHARE))
    return TorchEngine(
        causal_lm,
        tokenizer,
        max_samples,
        cache_tokens=cache_tokens,
        stages_weights=settings.has_spare_weights,
        timeout_s=config.rollout.engine_timeout_s,
        base=base_digest(config),
        float32_head=config.model.float32_head,
        speculates=config.rollout.speculate,
    )


@torch.inference_mode()
def _make_runner(
    causal_lm: CausalLM,
    routing: RoutingReplay | None,
    max_samples: int,
    cache_tokens: int,
    products: Products,
) -> ModelRunner[Any]:
    if causal_lm.supports_packing:
        if causal_lm.device.type == "cuda":
            passes = proven_passes(causal_lm, routing, max_samples, products)
            return PackedRunner(causal_lm, cache_tokens, passes)
        return PackedRunner(causal_lm, cache_tokens, llama_passes(causal_lm, products))
    runner = PlainRunner(causal_lm, 8)
    try:
        row = runner.start(Prefill(ModelInput([1, 2]), 2), 0)
        assert row
        runner.advance([(row, [1, 2])], None)
        runner.advance([(row, [3]), (runner.fork(row), [4])], None)
    except Exception as error:
        raise InputError(
            f"model.name: the torch engine cannot decode this model: {first_line(error)}"
        ) from error
    return PlainRunner(causal_lm, cache_tokens)


def _spare_tokens(causal_lm: CausalLM, share: float = _CACHE_SHARE) -> int:
    if causal_lm.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(causal_lm.device)
    else:
        free_bytes = available_bytes()
    tokens = int(free_bytes * share) // max(causal_lm.cache_bytes_per_token, 1)
    return min(tokens, _MOST_CACHE_TOKENS)
