"""One server from its start to its failure: requests are aborted and continued across updates."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from functools import partial

from torch import Tensor

from rollmesh.errors import Internal, Unavailable
from rollmesh.telemetry.logs import fields
from rollmesh.utils.aio import Observable, cancel
from rollmesh.v1.generation_pb2 import WeightsId
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.server.base import ServerApi
from rollmesh_rollout.engines.server.errors import ServerFailed
from rollmesh_rollout.engines.server.sample_state import SampleState
from rollmesh_rollout.engines.server.weight_senders import BroadcastSender

log = logging.getLogger(__name__)

_MAX_EMPTY_REPLIES = 3
# A request that was on its way may have missed the abort.
_ABORT_AGAIN_S = 0.1


class ServerInstance:
    """A running server. No request to it spans an update, so each token's version is certain."""

    def __init__(self, api: ServerApi, serving: Observable[WeightsId]) -> None:
        self.api = api
        # The first cause of its failure. Empty while it works.
        self.failure = Observable("")
        self.has_sampled = False
        self._serving = serving
        # The time between two pauses. Each has a new object; None is a pause.
        self._epoch = Observable[object](None)
        self._has_cache = True
        # Updates, sleeping and waking take turns.
        self._control = asyncio.Lock()
        self._streams = Observable(0)
        self._last_progress = 0.0
        self._aborts: set[asyncio.Task[None]] = set()

    def fail(self, cause: str) -> None:
        """Give the server up. The engine then starts another."""
        self.failure.set(self.failure.value or cause)

    async def close(self) -> None:
        await cancel(*self._aborts)

    async def until_stalled(self, timeout_s: float) -> str:
        """Return a cause once it has work and samples nothing. An open port proves nothing."""
        while not (self._streams.value and time.monotonic() - self._last_progress > timeout_s):
            await asyncio.sleep(min(1, timeout_s / 4))
        return f"it sampled nothing within rollout.engine_timeout_s ({timeout_s:g} s)"

    async def update_weights(self, weights: WeightsId, sender: BroadcastSender) -> None:
        """Pause, load a version, and go on under it."""
        async with self._control:
            await self.api.join(sender)
            await self._swap(weights, partial(self.api.update_weights, weights, sender))

    async def update_adapter(self, weights: WeightsId, tensors: Mapping[str, Tensor]) -> None:
        """The same for a version that is a LoRA adapter."""
        async with self._control:
            await self.api.stage_adapter(tensors)
            await self._swap(weights, partial(self.api.use_adapter, weights))

    async def _swap(self, weights: WeightsId, load: Callable[[], Awaitable[None]]) -> None:
        started = time.monotonic()
        await self._pause()
        try:
            await load()
        except Unavailable:
            await self._resume()
            raise
        self._serving.set(weights)
        await self._resume()
        seconds = round(time.monotonic() - started, 3)
        log.info("paused for weights", extra=fields(version=weights.version, seconds=seconds))

    async def release_cache(self) -> None:
        """Pause until `restore_cache`, and free the KV cache."""
        async with self._control:
            await self._pause()
            self._has_cache = False
            await self.api.release_cache()

    async def restore_cache(self) -> None:
        async with self._control:
            await self.api.restore_cache()
            self._has_cache = True
            await self._resume()

    async def _pause(self) -> None:
        """End all requests, and take their last events.

        Those hold the tokens that were not sent yet. An end token is always sent at once, so to
        drop the others would favour short responses.
        """
        self._epoch.set(None)
        while self._streams.value:
            await self.api.abort(None)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_AGAIN_S):
                    await self._streams.until(lambda n: not n)
        await self.api.pause()

    async def _resume(self) -> None:
        if self._serving.value.digest and self._has_cache:
            await self.api.resume()
            self._epoch.set(object())

    async def complete(self, sample: SampleState, emit: Callable[[Chunk], None]) -> None:
        """Send a request in each epoch, until the sample is finished or the server fails."""
        empty_replies = 0
        while not sample.is_finished:
            epoch, known = await self._epoch.until(bool), len(sample.token_ids)
            try:
                await self._stream(sample, emit)
            except ServerFailed as failure:
                self.fail(str(failure))
                return
            empty_replies += self._epoch.value is epoch and len(sample.token_ids) == known
            if empty_replies == _MAX_EMPTY_REPLIES and not sample.is_finished:
                lack = "its routed experts" if sample.has_all_tokens else "sampling a token"
                raise Internal(f"the engine ends the request without {lack}")

    async def _stream(self, sample: SampleState, emit: Callable[[Chunk], None]) -> None:
        def emit_all(chunks: Iterable[Chunk]) -> None:
            for chunk in chunks:
                self._last_progress, self.has_sampled = time.monotonic(), True
                emit(chunk)

        request, has_ended, is_aborted = sample.next_request(), False, False
        if not self._streams.value:
            self._last_progress = time.monotonic()
        self._streams.set(self._streams.value + 1)
        try:
            async with aclosing(self.api.generate(request)) as events:
                async for event in events:
                    has_ended = event.is_last
                    if event.weights_digest != self._serving.value.digest:
                        raise ServerFailed("someone else has restarted it or changed its weights")
                    emit_all(sample.add_tokens(event, self._serving.value))
                    if has_ended:
                        emit_all(sample.add_experts(event.experts))
                    elif sample.is_finished:
                        return
                    elif sample.has_all_tokens and not is_aborted:
                        # A stop string has ended it, and the rows come with the server's own end.
                        is_aborted = True
                        await self._abort(request.id)
        finally:
            self._streams.set(self._streams.value - 1)
            if not has_ended and not self.failure.value:
                abort = asyncio.create_task(self._abort(request.id))
                self._aborts.add(abort)
                abort.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        try:
            await self.api.abort(request_id)
        except ServerFailed as failure:
            self.fail(str(failure))
