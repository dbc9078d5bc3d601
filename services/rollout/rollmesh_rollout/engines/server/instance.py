"""One server from its start to its failure: requests are aborted and continued across updates."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing

from rollmesh.errors import Internal
from rollmesh.utils.aio import Observable, cancel, race
from rollmesh.v1.generation_pb2 import WeightsId
from rollmesh.v1.weights_pb2 import Manifest
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.server.base import ServerApi
from rollmesh_rollout.engines.server.errors import ServerFailed
from rollmesh_rollout.engines.server.sample_state import SampleState
from rollmesh_rollout.engines.server.weight_senders import BroadcastSender

_MAX_EMPTY_REPLIES = 3
# For the last event of a request that an update ends. Without it, the next makes its rows anew.
_LAST_EVENT_TIMEOUT_S = 5


class ServerInstance:
    """A running server. No request to it spans an update, so each token's version is certain."""

    def __init__(self, api: ServerApi, serving: Observable[WeightsId]) -> None:
        self.api = api
        # The first cause of its failure. Empty while it works.
        self.failure = Observable("")
        self.has_sampled = False
        self._serving = serving
        # A weight epoch is the time between two updates. Each has a new object; None is an update.
        self._epoch = Observable[object](None)
        self._streams = 0
        self._last_progress = 0.0
        self._aborts: set[asyncio.Task[None]] = set()

    def fail(self, cause: str) -> None:
        """Give the server up. The engine then starts another."""
        self.failure.set(self.failure.value or cause)

    async def close(self) -> None:
        await cancel(*self._aborts)

    async def until_stalled(self, timeout_s: float) -> str:
        """Return a cause once it has work and samples nothing. An open port proves nothing."""
        while not (self._streams and time.monotonic() - self._last_progress > timeout_s):
            await asyncio.sleep(min(1, timeout_s / 4))
        return f"it sampled nothing within rollout.engine_timeout_s ({timeout_s:g} s)"

    async def update_weights(
        self, weights: WeightsId, manifest: Manifest, sender: BroadcastSender
    ) -> None:
        """End the weight epoch, and load a version. Samples wait until `start_epoch`."""
        await self.api.join(sender)
        self._epoch.set(None)
        await self.api.update_weights(weights, manifest)

    def start_epoch(self) -> None:
        """Let samples go on, under the weights that the engine now reports."""
        self._last_progress = time.monotonic()
        self._epoch.set(object())

    async def complete(self, sample: SampleState, emit: Callable[[Chunk], None]) -> None:
        """Send a request in each weight epoch, until the sample is finished or the server fails."""
        empty_replies = 0
        while not sample.is_finished:
            epoch, known = await self._epoch.until(bool), len(sample.token_ids)
            try:
                await race(self._stream(epoch, sample, emit), self._until_over(epoch, sample))
            except ServerFailed as failure:
                self.fail(str(failure))
                return
            empty_replies += self._epoch.value is epoch and len(sample.token_ids) == known
            if empty_replies == _MAX_EMPTY_REPLIES and not sample.is_finished:
                lack = "its routed experts" if sample.has_all_tokens else "sampling a token"
                raise Internal(f"the engine ends the request without {lack}")

    async def _until_over(self, epoch: object, sample: SampleState) -> None:
        await self._epoch.wait_for_change(epoch)
        if sample.routing:
            await asyncio.sleep(_LAST_EVENT_TIMEOUT_S)

    async def _stream(
        self, epoch: object, sample: SampleState, emit: Callable[[Chunk], None]
    ) -> None:
        def emit_all(chunks: Iterable[Chunk]) -> None:
            for chunk in chunks:
                self._last_progress, self.has_sampled = time.monotonic(), True
                emit(chunk)

        request, has_ended, is_aborted = sample.next_request(), False, False
        if not self._streams:
            self._last_progress = time.monotonic()
        self._streams += 1
        try:
            async with aclosing(self.api.generate(request)) as events:
                async for event in events:
                    has_ended = event.is_last
                    if self._epoch.value is epoch:
                        if event.weights_digest != self._serving.value.digest:
                            raise ServerFailed(
                                "someone else has restarted it or changed its weights"
                            )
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
            self._streams -= 1
            # A failure ends all requests itself, and so does an update, but for one that came late.
            may_run = self._epoch.value is epoch or sample.routing is not None
            if not has_ended and may_run and not self.failure.value:
                abort = asyncio.create_task(self._abort(request.id))
                self._aborts.add(abort)
                abort.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        try:
            await self.api.abort(request_id)
        except ServerFailed as failure:
            self.fail(str(failure))
