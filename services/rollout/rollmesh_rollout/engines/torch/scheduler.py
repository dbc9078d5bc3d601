"""Continuous batching: which sequences take the next step, which are evicted, and when they end."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from rollmesh.errors import InvalidArgument, StatusError
from rollmesh.generation.grammar_masks import Bits
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.stop_conditions import Vocabulary, finish_reason
from rollmesh_rollout.engines.torch.branches import (
    Branch,
    Request,
    fork,
    recorded_mask,
    rows_to_sample,
)
from rollmesh_rollout.engines.torch.drafts import Drafter
from rollmesh_rollout.engines.torch.model_runner import ModelRunner, Prefill
from rollmesh_rollout.engines.torch.multi_step import MultiStep
from rollmesh_rollout.engines.torch.sampler import Draws, RowToSample, sample

log = logging.getLogger(__name__)

# A sample is admitted only if each running one could then grow by this much, or all of them by
# that share of the cache. Otherwise it would be prefilled only to be evicted.
_HEADROOM_TOKENS = 256
_HEADROOM_SHARE = 1 / 8


Results = dict[Request, list[Chunk] | StatusError]
_Drawn = tuple[RowToSample, Draws]
_Feeds = list[tuple[Any, Sequence[int]]]


class Scheduler:
    """Admits waiting samples to the batch, and draws a token for each running one per step.

    All that run are older than all that wait. The youngest is evicted first, so the oldest ends.

    A step with few rows also feeds each a draft. A token of that is kept only if the sampler draws
    it, with the random number of its place, so speculation changes no sample. `step_rows` is the
    number of rows that double the time of an empty step, and 0 turns speculation off.

    While all rows only decode, and alike, it takes up to `most_steps` as a `MultiStep`.
    """

    def __init__(
        self,
        runner: ModelRunner[Any],
        routing: RoutingReplay | None,
        vocabulary: Vocabulary,
        max_samples: int,
        prefill_tokens: int,
        step_rows: int,
        most_steps: int,
    ) -> None:
        self._runner = runner
        self._routing = routing
        self._vocabulary = vocabulary
        self._max_samples = max_samples
        self._prefill_tokens = prefill_tokens
        self._step_rows = step_rows if step_rows and runner.can_rewind else 0
        self._most_steps = most_steps if runner.can_rewind and not step_rows else 1
        self._capacity = runner.free_tokens
        self._waiting: deque[Branch] = deque()
        self._running: list[Branch] = []
        # The branch that found no room. It need not look again until a row has ended.
        self._refused: Branch | None = None
        self.evictions = 0

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(Branch(request, list(range(len(request.rngs)))))

    def drop_running(self) -> set[Request]:
        """Give up the requests that were in a step that raised, and return them."""
        requests = {branch.request for branch in self._running}
        for request in requests:
            request.is_abandoned = True
        self._running, self._refused = [], None
        self._runner.clear()
        return requests

    def evict_all(self) -> None:
        """Make every sample wait, and free the runner's memory."""
        while self._running:
            self._evict()
        self._runner.clear()

    def reset_prefix_cache(self) -> None:
        """Let no later request use a cache that the present weights had a part in."""
        # One that has yet to draw a token would report the next weights alone.
        if self._running and self._running[-1].prefill:
            self._evict()
        self._runner.reset_prefix_cache()

    def step(self, weights: pb.WeightsId) -> Results:
        """Give every running sample more tokens, or a further chunk of its prefill."""
        results: Results = {}
        self._make_room()
        feeds = self._feeds(results)
        if not feeds:
            return results
        if (steps := self._steps_ahead()) > 1:
            return {**self._multi_step(feeds, steps, weights), **results}
        if self._draft():
            feeds = [
                (branch.row, [token])
                for branch in self._running
                for token in (branch.response[-1], *branch.draft)
            ]
        records = any(branch.request.experts_from is not None for branch in self._running)
        logits, chosen = self._runner.advance(feeds, self._routing if records else None)
        rows = [row for branch in self._running for row in rows_to_sample(branch)]
        all_draws, experts = sample(logits, rows, chosen)
        drawn = zip(rows, all_draws, strict=True)
        chunks: dict[Request, list[Chunk]] = {}
        unfinished = []
        for branch in self._running:
            kept = self._verified(branch, list(islice(drawn, 1 + len(branch.draft))))
            if experts is not None and branch.request.experts_from is not None:
                branch.experts.append(experts[self._runner.places(branch.row, branch.first_wanted)])
            children = [branch]
            for row, draws in kept:
                if draws.tokens:
                    its_chunks = chunks.setdefault(branch.request, [])
                    children = self._extend(branch, draws, row.allowed, weights, its_chunks)
            unfinished += children
        self._running = unfinished
        return {**chunks, **results}

    def _steps_ahead(self) -> int:
        """How many steps can be taken without the host's seeing their tokens."""
        running = self._running
        if self._most_steps == 1 or any(branch.prefill for branch in running):
            return 1
        requests = {branch.request for branch in running}
        if any(each.needs_host for each in requests) or len({each.kind for each in requests}) > 1:
            return 1
        return min(
            self._most_steps,
            self._runner.free_tokens // len(running),
            # Where all responses are short, most of the steps would be taken back.
            max(len(branch.response) for branch in running),
            *(branch.request.sampling.max_new_tokens - len(branch.response) for branch in running),
        )

    def _multi_step(self, feeds: _Feeds, steps: int, weights: pb.WeightsId) -> Results:
        running, advance = self._running, partial(self._runner.advance, feeds, None)
        logits, _ = advance(None)
        uniforms = np.empty((steps, len(running), max(len(each.samples) for each in running)))
        for index, branch in enumerate(running):
            own = [branch.request.uniforms(n, len(branch.response), steps) for n in branch.samples]
            by_step = np.array(own).T
            uniforms[:, index] = by_step[:, :1]
            uniforms[:, index, : len(own)] = by_step
        rows = [row for branch in running for row in rows_to_sample(branch)]
        taken = MultiStep(logits, rows, uniforms, lambda drawn: advance(drawn)[0])
        kept = list(map(self._before_the_end, running, taken.fed()))
        last_draws = taken.draws(list(map(len, kept)))
        chunks: dict[Request, list[Chunk]] = {}
        unfinished = []
        for index, (branch, tokens) in enumerate(zip(running, kept, strict=True)):
            its_chunks = chunks.setdefault(branch.request, [])
            if tokens:
                branch.response += tokens
                records = *taken.records(index, len(tokens)), weights, pb.FINISH_REASON_UNSPECIFIED
                its_chunks += (Chunk(number, tokens, *records) for number in branch.samples)
            if surplus := steps - 1 - len(tokens):
                self._runner.rewind(branch.row, surplus)
            unfinished += self._extend(branch, last_draws[index], None, weights, its_chunks)
        self._running = unfinished
        return {**chunks}

    def _before_the_end(self, branch: Branch, tokens: Iterable[int]) -> list[int]:
        """Those of these next tokens that would be fed. Nothing is drawn after a last token."""
        response, length = branch.response, len(branch.response)
        for token in tokens:
            response.append(token)
            if finish_reason(response, branch.request.sampling, self._vocabulary):
                response.pop()
                break
        kept = response[length:]
        del response[length:]
        return kept

    def _draft(self) -> bool:
        """Give the rows the drafts that are worth their time, and say whether there are any."""
        if not self._step_rows or any(branch.prefill for branch in self._running):
            return False
        rows = len(self._running)
        # What a token adds to the step's time, over the time that each row takes of it anyway.
        least_chance = rows / (rows + self._step_rows)
        room = left = max(0, min(self._max_samples, self._runner.free_tokens) - rows)
        for branch in self._running:
            if not (left and (drafter := branch.request.drafter)):
                continue
            guesses = islice(drafter.draft(branch.response, least_chance), left)
            branch.draft = self._before_the_end(branch, guesses)
            left -= len(branch.draft)
        return left < room

    def _verified(self, branch: Branch, drawn: list[_Drawn]) -> list[_Drawn]:
        """The draws up to the first in which a sample left the draft. The rest is taken back."""
        draft, branch.draft, right = branch.draft, (), 0
        while right < len(draft) and set(drawn[right][1].tokens) == {draft[right]}:
            right += 1
        if right < len(draft):
            self._runner.rewind(branch.row, len(draft) - right)
        return drawn[: right + 1]

    def _make_room(self) -> None:
        """Drop what nobody waits for, and evict until each row that decodes can have a slot."""
        for branch in [branch for branch in self._running if branch.request.is_abandoned]:
            self._running.remove(branch)
            self._end(branch)
        while self._runner.free_tokens < sum(not branch.prefill for branch in self._running):
            self._evict()
            self.evictions += 1
            if self.evictions.bit_count() == 1:
                log.info(
                    "the KV cache of %d tokens is full: %d evictions so far, each to resume later",
                    *(self._capacity + 1, self.evictions),
                )

    def _evict(self) -> None:
        branch = self._running[-1]
        self._end(branch)
        branch.prefill, branch.experts = (), []
        self._waiting.appendleft(branch)
        self._running.pop()

    def _end(self, branch: Branch) -> None:
        self._runner.end(branch.row)
        branch.row = self._refused = None

    def _feeds(self, results: Results) -> _Feeds:
        """Each running row with its next tokens. Others are admitted while the step has room."""
        feeds: _Feeds = []
        left = self._prefill_tokens
        while len(feeds) < len(self._running) or (left > 0 and self._admit(results)):
            branch = self._running[len(feeds)]
            tokens: Sequence[int] = branch.response[-1:]
            if branch.prefill:
                end = branch.row.fed + left if self._runner.can_chunk else None
                tokens = branch.prefill[branch.row.fed : end]
                left -= len(tokens)
            feeds.append((branch.row, tokens))
        return feeds

    def _admit(self, results: Results) -> bool:
        """Start the oldest branch that waits, if there is room."""
        while self._waiting:
            branch, request = self._waiting[0], self._waiting[0].request
            if branch.length > self._capacity and not request.is_abandoned:
                request.is_abandoned, results[request] = True, self._too_long(branch)
            if not request.is_abandoned:
                return branch is not self._refused and self._start(branch)
            self._waiting.popleft()
        return False

    def _start(self, branch: Branch) -> bool:
        request, spare = branch.request, 0
        if self._running:
            samples = sum(len(each.samples) for each in (*self._running, branch))
            if samples > self._max_samples:
                return False
            headroom = min(samples * _HEADROOM_TOKENS, int(self._capacity * _HEADROOM_SHARE))
            spare = samples + headroom
        whole = request.prompt.extended(branch.response)
        prefill = Prefill(whole, len(request.prompt), branch.first_wanted, request.shares_prefix)
        branch.row = self._runner.start(prefill, spare)
        if branch.row is None:
            self._refused = branch
            return False
        branch.prefill = whole.token_ids
        # A grammar cannot be taken back.
        if self._step_rows and not (request.drafter or request.guide.grammar):
            request.drafter = Drafter(request.prompt.token_ids)
        self._running.append(self._waiting.popleft())
        return True

    def _too_long(self, branch: Branch) -> InvalidArgument:
        return InvalidArgument(
            f"a prompt of {len(branch.request.prompt)} tokens with a response of "
            f"{len(branch.response) + 1} does not fit the engine's KV cache of "
            f"{self._capacity + 1} tokens, even alone; shorten the prompts, lower "
            "sampling.max_new_tokens, or leave the engine more memory"
        )

    def _extend(
        self,
        branch: Branch,
        draws: Draws,
        allowed: Bits | None,
        weights: pb.WeightsId,
        chunks: list[Chunk],
    ) -> list[Branch]:
        """Add the drawn tokens to `chunks`, and return the branches that go on."""
        request, was_prefilled = branch.request, bool(branch.prefill)
        supports = () if draws.support is None else (draws.support,)
        experts = np.concatenate(branch.experts) if branch.experts else None
        branch.prefill, branch.experts = (), []
        records = experts, recorded_mask(request, allowed), draws.top_logprobs
        if request.guide.grammar:
            request.guide.grammar.advance(draws.tokens[0])
        unfinished: list[Branch] = []
        for child, logprob in fork(branch, draws.tokens, draws.logprobs):
            reason = finish_reason(child.response, request.sampling, self._vocabulary)
            chunks += (
                Chunk(index, child.response[-1:], (logprob,), supports, weights, reason, *records)
                for index in child.samples
            )
            if request.drafter:
                request.drafter.learn(child.response)
            if request.shares_prefix and (was_prefilled or reason):
                self._runner.cache_prefix(branch.row, request.prompt.extended(child.response[:-1]))
            if not reason:
                child.row = self._runner.fork(branch.row) if unfinished else branch.row
                unfinished.append(child)
        if not unfinished:
            self._end(branch)
        return unfinished
