"""An SGLang server behind the `Engine` protocol."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, Internal, InvalidArgument, RunError, Unavailable
from rollmesh.generation.routed_experts import RoutingShape
from rollmesh.generation.settings import Sampling
from rollmesh.models.rope import rope_limit
from rollmesh.models.routing_replay import Unroutable
from rollmesh.utils.aio import Observable, all_of, cancel, race
from rollmesh.v1 import weights_pb2
from rollmesh.v1.generation_pb2 import WeightsId
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import require_shapes
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.server.client import Api, ServerFailed
from rollmesh_rollout.engines.server.process import Server
from rollmesh_rollout.engines.server.weight_senders import Sender, StageSender
from rollmesh_rollout.engines.sglang.request import RequestState
from rollmesh_rollout.engines.sglang.routed_experts import RECORDING_FLAG, ExpertLog
from rollmesh_rollout.engines.sglang.weight_update import Superseded, Updater

log = logging.getLogger(__name__)

# With no token sampled in between.
_MAX_FAILURES = 4
# A request that has seen this many servers die is taken to be the cause.
_MAX_DEATHS_OF_A_REQUEST = 2
_MAX_EMPTY_REPLIES = 3
# For the last event of a request that an update ends. Without it, the next makes its rows anew.
_LAST_EVENT_S = 5


@dataclass(eq=False)
class _Life:
    """One server process, from its start to its failure."""

    api: Api
    updater: Updater
    sends_only_new_tokens: bool
    records_experts: bool
    failure: Observable[str] = field(default_factory=lambda: Observable(""))
    # A new object for each spell of sampling between two updates, and None during one.
    spell: Observable[object] = field(default_factory=lambda: Observable(None))
    streams: int = 0
    last_progress: float = 0.0

    def fail(self, cause: str) -> None:
        self.failure.set(self.failure.value or cause)


class SglangEngine:
    """No request to the server spans an update, so each token's version is known for certain."""

    def __init__(
        self,
        server: Server,
        config: RunConfig,
        tokenizer: Tokenizer,
        shapes: Mapping[str, tuple[int, ...]],
        routing: RoutingShape | Unroutable,
    ) -> None:
        self.serving = Observable(WeightsId())
        self._server = server
        self._config = config
        self._tokenizer = tokenizer
        self._shapes = shapes
        self._routing = routing
        self._rope_limit = rope_limit(config, tokenizer.model_config)
        self._model_type: str = tokenizer.model_config.model_type
        self._own_sender = StageSender(self._model_type)
        self._life = Observable[_Life | None](None)
        self._turns = asyncio.Semaphore(config.rollout.max_batch_samples)
        self._failures = 0
        self._deaths_seen: Counter[int] = Counter()
        self._aborts: set[asyncio.Task[None]] = set()

    @property
    def digest(self) -> str:
        return self.serving.value.digest

    def require_routing(self) -> RoutingShape:
        if isinstance(self._routing, Unroutable):
            raise InvalidArgument(f"record_experts: {self._routing.obstacle}")
        return self._routing

    async def run(self) -> NoReturn:
        has_started = False
        while True:
            try:
                async with self._server.running() as running:
                    life = await self._meet(running.api)
                    has_started = True
                    self._life.set(life)
                    try:
                        life.fail(
                            await race(running.death, life.failure.until(bool), self._hang(life))
                        )
                    finally:
                        self._life.set(None)
                        self.serving.set(WeightsId())
                        await cancel(*self._aborts)
                cause = life.failure.value
            except ServerFailed as failure:
                if not has_started:
                    raise InputError(f"SGLang did not start: {failure}") from None
                cause = str(failure)
            self._failures += 1
            if self._failures >= _MAX_FAILURES:
                raise RunError(f"SGLang failed {self._failures} times in a row; last, {cause}")
            log.error("SGLang failed, and starts again: %s", cause)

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
        """The server keeps the cache of every request, shared or not."""
        # An id outside the vocabulary would kill the server.
        if not 0 <= min(prompt) <= max(prompt) < self._tokenizer.vocabulary_size:
            raise InvalidArgument("the prompt has an id outside the model's vocabulary")
        sampling.require_in_vocabulary(self._tokenizer.vocabulary_size)
        if (limit := self._rope_limit) and len(prompt) + sampling.max_new_tokens > limit.tokens:
            raise InvalidArgument(
                f"the prompt and sampling.max_new_tokens exceed the model's {limit.tokens} "
                f"tokens, {limit.reason}"
            )
        life = await self._current_life()
        new_log = partial(self._expert_log, life, experts_from)
        first, *others = (
            RequestState(index, prompt, seed, sampling, record_supports, self._tokenizer, new_log())
            for index, seed in enumerate(seeds)
        )
        chunks: list[Chunk] = []
        has_news, is_prefilled = asyncio.Event(), asyncio.Event()

        def deliver(chunk: Chunk) -> None:
            chunks.append(chunk)
            has_news.set()
            is_prefilled.set()

        async def after_the_first(answer: RequestState) -> None:
            """The others then find the prompt in the server's cache."""
            await is_prefilled.wait()
            await self._answer(life, answer, deliver)

        answering = all_of(self._answer(life, first, deliver), *map(after_the_first, others))
        work = asyncio.ensure_future(race(answering, life.failure.until(bool)))
        work.add_done_callback(lambda _: has_news.set())
        try:
            while chunks or not work.done():
                await has_news.wait()
                has_news.clear()
                if fresh := chunks[:]:
                    chunks.clear()
                    yield fresh
            work.result()
            if not all(answer.is_finished for answer in (first, *others)):
                raise self._lost(hash((*prompt, *seeds)), life.failure.value)
        finally:
            await cancel(work)

    async def load_weights(
        self, weights: WeightsId, manifest: weights_pb2.Manifest, buffer: WeightBuffer
    ) -> None:
        self._own_sender.buffer = buffer
        await self.receive_weights(weights, manifest, self._own_sender)

    async def receive_weights(
        self, weights: WeightsId, manifest: weights_pb2.Manifest, sender: Sender
    ) -> None:
        """Raises `Unavailable` if the engine is left serving nothing."""
        require_shapes(manifest, self._shapes)
        life = await self._current_life()

        async def update() -> None:
            await life.updater.join(sender)
            life.spell.set(None)
            await life.updater.update(weights, manifest)

        try:
            await race(update(), life.failure.until(bool))
        except Superseded:
            self.serving.set(WeightsId())
            raise Unavailable("a later version replaced it during the broadcast") from None
        except ServerFailed as failure:
            life.fail(str(failure))
        if life.failure.value:
            await self._life.other_than(life)
            raise Unavailable(f"SGLang failed during the update: {life.failure.value}")
        self.serving.set(weights)
        life.last_progress = time.monotonic()
        life.spell.set(object())

    async def rename_weights(self, weights: WeightsId) -> None:
        self.serving.set(weights)

    async def _current_life(self) -> _Life:
        life = await self._life.until(bool)
        assert life is not None
        return life

    async def _meet(self, api: Api) -> _Life:
        model, settings = await api.get("model_info"), await api.get("server_info")
        if model.get("model_type", self._model_type) != self._model_type:
            raise InputError(
                f"SGLang at {api.url} serves a {model['model_type']} model, "
                f"but model.name is a {self._model_type}"
            )
        if (settings.get("dp_size") or 1) * (settings.get("pp_size") or 1) > 1:
            raise InputError(f"SGLang at {api.url} may use tensor parallelism, but no other kind")
        records_experts = bool(settings.get("enable_return_routed_experts"))
        if self._config.algorithm.routing_replay and not records_experts:
            raise InputError(
                f"algorithm.routing_replay needs SGLang at {api.url} to run with {RECORDING_FLAG}"
            )
        bucket_bytes = self._config.weights.bucket_bytes
        updater = Updater(api, settings["tp_size"], self._model_type, bucket_bytes)
        return _Life(api, updater, settings["incremental_streaming_output"], records_experts)

    def _expert_log(self, life: _Life, first_row: int | None) -> ExpertLog | None:
        if first_row is None:
            return None
        shape = self.require_routing()
        # The server would ignore the wish, and say nothing.
        if not life.records_experts:
            raise InvalidArgument(f"record_experts: SGLang runs without {RECORDING_FLAG}")
        layers = self._tokenizer.model_config.get_text_config().num_hidden_layers
        return ExpertLog(shape, layers, first_row)

    async def _answer(
        self, life: _Life, answer: RequestState, deliver: Callable[[Chunk], None]
    ) -> None:
        empty_replies = 0
        async with self._turns:
            while not answer.is_finished:
                spell, known = await life.spell.until(bool), len(answer.token_ids)
                try:
                    await race(
                        self._stream(life, spell, answer, deliver), _end_of(life, spell, answer)
                    )
                except ServerFailed as failure:
                    life.fail(str(failure))
                    return
                empty_replies += life.spell.value is spell and len(answer.token_ids) == known
                if empty_replies == _MAX_EMPTY_REPLIES and not answer.is_finished:
                    lack = "its routed experts" if answer.has_all_tokens else "sampling a token"
                    raise Internal(f"SGLang ends the request without {lack}")

    async def _stream(
        self, life: _Life, spell: object, answer: RequestState, deliver: Callable[[Chunk], None]
    ) -> None:
        request, seen, has_ended = answer.request(), 0, False
        is_aborted = False
        if not life.streams:
            life.last_progress = time.monotonic()
        life.streams += 1
        try:
            async with aclosing(life.api.generate(request)) as events:
                async for event in events:
                    facts: dict[str, Any] = event["meta_info"]
                    has_ended = bool(facts.get("finish_reason"))
                    if life.spell.value is spell:
                        if facts["weight_version"] != self.digest:
                            raise ServerFailed(
                                "someone else has restarted it or changed its weights"
                            )
                        for chunk in answer.take(event, seen, self.serving.value):
                            life.last_progress, self._failures = time.monotonic(), 0
                            deliver(chunk)
                    seen = 0 if life.sends_only_new_tokens else len(event["output_ids"])
                    if has_ended:
                        for chunk in answer.take_experts(event):
                            life.last_progress, self._failures = time.monotonic(), 0
                            deliver(chunk)
                    elif answer.is_finished:
                        return
                    elif answer.has_all_tokens and not is_aborted:
                        # A stop string has ended it, and the rows come with the server's own end.
                        is_aborted = True
                        await _abort(life, request["rid"])
        finally:
            life.streams -= 1
            # A failure ends all requests itself, and so does an update, but for one that came late.
            may_run = life.spell.value is spell or answer.experts is not None
            if not has_ended and may_run and not life.failure.value:
                abort = asyncio.create_task(_abort(life, request["rid"]))
                self._aborts.add(abort)
                abort.add_done_callback(self._aborts.discard)

    async def _hang(self, life: _Life) -> str:
        """A port that still answers proves nothing, so only tokens count."""
        limit_s = self._config.rollout.engine_timeout_s
        while not (life.streams and time.monotonic() - life.last_progress > limit_s):
            await asyncio.sleep(min(1, limit_s / 4))
        return f"it sampled nothing within rollout.engine_timeout_s ({limit_s:g} s)"

    def _lost(self, request: int, cause: str) -> Exception:
        self._deaths_seen[request] += 1
        if self._deaths_seen[request] >= _MAX_DEATHS_OF_A_REQUEST:
            del self._deaths_seen[request]
            return Internal(f"SGLang failed again under this request: {cause}")
        return Unavailable(f"SGLang failed: {cause}")


async def _end_of(life: _Life, spell: object, answer: RequestState) -> None:
    await life.spell.other_than(spell)
    if answer.experts:
        await asyncio.sleep(_LAST_EVENT_S)


async def _abort(life: _Life, request_id: str) -> None:
    try:
        await life.api.post("abort_request", rid=request_id)
    except ServerFailed as failure:
        life.fail(str(failure))
