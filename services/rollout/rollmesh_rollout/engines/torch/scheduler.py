"""Continuous batching: which sequences take the next step, and when they end."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor

from rollmesh.generation.model_input import ModelInput
from rollmesh.generation.routed_experts import Experts
from rollmesh.generation.settings import Sampling
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.stop_conditions import Vocabulary, finish_reason
from rollmesh_rollout.engines.torch.model_runner import ModelRunner, Prefill
from rollmesh_rollout.engines.torch.sampler import RowToSample, sample

# More would delay the rows that are decoding, for little gain in speed.
_PREFILL_TOKENS = 2048


@dataclass(eq=False)
class Request:
    """One call of `generate`: a prompt, and a random stream for each of its samples."""

    prompt: ModelInput
    rngs: list[np.random.Generator]
    sampling: Sampling
    record_supports: bool
    # The first token of the prompt whose experts are recorded. None records none.
    experts_from: int | None
    # Whether it uses the prefix cache. It stops adding to it when the weights change under it.
    shares_prefix: bool
    # Set from another thread when the caller has gone.
    is_abandoned: bool = False


@dataclass(slots=True)
class _Branch:
    """The samples of a request that have drawn the same tokens so far. They share one row."""

    request: Request
    samples: list[int]
    response: list[int] = field(default_factory=list)
    parent_row: int = -1


class Scheduler:
    """Admits waiting requests to the batch, and samples a token for each running one per step."""

    def __init__(
        self,
        runner: ModelRunner,
        routing: RoutingReplay | None,
        vocabulary: Vocabulary,
        max_samples: int,
        max_cached_tokens: int,
    ) -> None:
        self._runner = runner
        self._routing = routing
        self._vocabulary = vocabulary
        self._max_samples = max_samples
        self._max_cached_tokens = max_cached_tokens
        self._waiting: deque[Request] = deque()
        self._branches: list[_Branch] = []

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._branches)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def drop_running(self) -> set[Request]:
        """Give up the requests that were in a step that raised, and return them."""
        requests = {branch.request for branch in self._branches}
        self._branches = []
        self._runner.clear()
        self._runner.reset_prefix_cache()
        return requests

    def reset_prefix_cache(self) -> None:
        """Let no later request use a cache that the present weights had a part in."""
        self._runner.reset_prefix_cache()
        for branch in self._branches:
            branch.request.shares_prefix = False

    def step(self, weights: pb.WeightsId) -> dict[Request, list[Chunk]]:
        """Give every running sample one more token."""
        self._branches = [branch for branch in self._branches if not branch.request.is_abandoned]
        parents = [branch.parent_row for branch in self._branches]
        tokens = [branch.response[-1] for branch in self._branches]
        prompts = self._admit()
        chunks: dict[Request, list[Chunk]] = {}
        if self._branches:
            logits, experts = self._advance(partial(self._runner.advance, parents, tokens, prompts))
            all_draws = sample(logits, [_row_to_sample(branch) for branch in self._branches])
            unfinished = []
            for row, (branch, draws) in enumerate(zip(self._branches, all_draws, strict=True)):
                supports = () if draws.support is None else (draws.support,)
                is_new = not branch.response
                for child, logprob in _fork(branch, row, draws.tokens, draws.logprobs):
                    reason = finish_reason(child.response, child.request.sampling, self._vocabulary)
                    token = child.response[-1:]
                    chunks.setdefault(branch.request, []).extend(
                        Chunk(index, token, (logprob,), supports, weights, reason, experts[row])
                        for index in child.samples
                    )
                    if child.request.shares_prefix and (is_new or reason):
                        self._runner.cache_prefix(
                            row, child.request.prompt.extended(child.response[:-1])
                        )
                    if not reason:
                        unfinished.append(child)
            self._branches = unfinished
        if not self._branches:
            self._runner.clear()
        return chunks

    def _advance(self, work: Callable[[], Tensor]) -> tuple[Tensor, list[Experts | None]]:
        """The logits, and for each branch the experts of the tokens that this step fed it."""
        found: list[Experts | None] = [None] * len(self._branches)
        if self._routing is None or all(b.request.experts_from is None for b in self._branches):
            return work(), found
        logits, rows = self._routing.record(work)
        for index, branch in enumerate(self._branches):
            if (first := branch.request.experts_from) is not None:
                count = 1 if branch.response else len(branch.request.prompt) - first
                found[index] = rows[np.asarray(self._runner.places[index][-count:])]
        return logits, found

    def _admit(self) -> list[Prefill]:
        """Start waiting requests in order of arrival. Even one too large to fit runs, alone."""
        prompts: list[Prefill] = []
        tokens = 0
        while self._waiting:
            request = self._waiting[0]
            if not request.is_abandoned:
                branch = _Branch(request, list(range(len(request.rngs))))
                prompt = Prefill(request.prompt, _reusable_tokens(request), request.shares_prefix)
                tokens += self._runner.uncached_tokens(prompt)
                too_long = prompts and tokens > _PREFILL_TOKENS
                if too_long or (self._branches and not self._fits([*self._branches, branch])):
                    break
                self._branches.append(branch)
                prompts.append(prompt)
            self._waiting.popleft()
        return prompts

    def _fits(self, branches: list[_Branch]) -> bool:
        """Whether there is room even if every sample forks and runs to the longest limit."""
        requests = {branch.request for branch in branches}
        samples = sum(len(branch.samples) for branch in branches)
        response_tokens = samples * max(request.sampling.max_new_tokens for request in requests)
        copies = len(requests) if self._runner.shares_prompts else samples
        prompt_tokens = copies * max(len(request.prompt) for request in requests)
        has_room = response_tokens + prompt_tokens <= self._max_cached_tokens
        return samples <= self._max_samples and has_room


def _reusable_tokens(request: Request) -> int:
    """How much of the prompt may come from the prefix cache."""
    if not request.shares_prefix:
        return 0
    # The last token gives the logits, and experts are seen only when a token is computed.
    return len(request.prompt) - 1 if request.experts_from is None else request.experts_from


def _row_to_sample(branch: _Branch) -> RowToSample:
    request = branch.request
    uniforms = [request.rngs[index].random() for index in branch.samples]
    return RowToSample(
        request.sampling,
        request.record_supports,
        request.prompt.token_ids,
        branch.response,
        uniforms,
    )


def _fork(
    branch: _Branch, row: int, tokens: list[int], logprobs: list[float]
) -> list[tuple[_Branch, float]]:
    """A branch for each distinct token that was drawn, with that token's log-probability."""
    if len(set(tokens)) == 1:
        # The usual case, in which the response need not be copied.
        branch.response.append(tokens[0])
        branch.parent_row = row
        return [(branch, logprobs[0])]
    children: dict[int, tuple[_Branch, float]] = {}
    for index, token, logprob in zip(branch.samples, tokens, logprobs, strict=True):
        if token not in children:
            children[token] = _Branch(branch.request, [], [*branch.response, token], row), logprob
        children[token][0].samples.append(index)
    return list(children.values())
