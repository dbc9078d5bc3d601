"""Continuous batching: which sequences take the next step, and when they end."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor

from rollmesh.generation.routed_experts import Experts
from rollmesh.generation.settings import Sampling
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.stop_conditions import Vocabulary, finish_reason
from rollmesh_rollout.engines.torch.model_runner import ModelRunner, NewPrompt
from rollmesh_rollout.engines.torch.sampler import RowToSample, sample

# More would delay the rows that are decoding, for little gain in speed.
_PREFILL_TOKENS = 2048


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    streams: list[np.random.Generator]
    sampling: Sampling
    record_supports: bool
    # The first token of the prompt whose experts are recorded. None records none.
    experts_from: int | None
    # Whether it uses and adds to what is kept. It stops adding when the weights change under it.
    shares_prefix: bool
    # Set from another thread when the caller has gone.
    is_abandoned: bool = False


@dataclass(slots=True)
class _Branch:
    """The samples of a job that have drawn the same tokens so far. They share one row."""

    job: Request
    samples: list[int]
    answer: list[int] = field(default_factory=list)
    parent_row: int = -1


class Scheduler:
    def __init__(
        self,
        decoder: ModelRunner,
        routers: RoutingReplay | None,
        vocabulary: Vocabulary,
        max_samples: int,
        max_cached_tokens: int,
    ) -> None:
        self._decoder = decoder
        self._routers = routers
        self._vocabulary = vocabulary
        self._max_samples = max_samples
        self._max_cached_tokens = max_cached_tokens
        self._waiting: deque[Request] = deque()
        self._branches: list[_Branch] = []

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._branches)

    def add(self, job: Request) -> None:
        self._waiting.append(job)

    def drop_running(self) -> set[Request]:
        """After a step that raised: give up the jobs that were in it."""
        jobs = {branch.job for branch in self._branches}
        self._branches = []
        self._decoder.clear()
        self._decoder.forget()
        return jobs

    def forget_prefixes(self) -> None:
        """The weights change. No later job may use a cache that the old ones had a part in."""
        self._decoder.forget()
        for branch in self._branches:
            branch.job.shares_prefix = False

    def step(self, weights: pb.WeightsId) -> dict[Request, list[Chunk]]:
        """Give every running sample one more token."""
        self._branches = [branch for branch in self._branches if not branch.job.is_abandoned]
        parents = [branch.parent_row for branch in self._branches]
        tokens = [branch.answer[-1] for branch in self._branches]
        prompts = self._admit()
        chunks: dict[Request, list[Chunk]] = {}
        if self._branches:
            logits, experts = self._advance(
                partial(self._decoder.advance, parents, tokens, prompts)
            )
            all_draws = sample(logits, [_row_to_sample(branch) for branch in self._branches])
            going_on = []
            for row, (branch, draws) in enumerate(zip(self._branches, all_draws, strict=True)):
                supports = () if draws.support is None else (draws.support,)
                is_new = not branch.answer
                for child, logprob in _fork(branch, row, draws.tokens, draws.logprobs):
                    reason = finish_reason(child.answer, child.job.sampling, self._vocabulary)
                    token = child.answer[-1:]
                    chunks.setdefault(branch.job, []).extend(
                        Chunk(index, token, (logprob,), supports, weights, reason, experts[row])
                        for index in child.samples
                    )
                    if child.job.shares_prefix and (is_new or reason):
                        self._decoder.keep(row, [*child.job.prompt, *child.answer[:-1]])
                    if not reason:
                        going_on.append(child)
            self._branches = going_on
        if not self._branches:
            self._decoder.clear()
        return chunks

    def _advance(self, work: Callable[[], Tensor]) -> tuple[Tensor, list[Experts | None]]:
        """The logits, and for each branch the experts of the tokens that this step fed it."""
        found: list[Experts | None] = [None] * len(self._branches)
        if self._routers is None or all(b.job.experts_from is None for b in self._branches):
            return work(), found
        logits, rows = self._routers.record(work)
        for index, branch in enumerate(self._branches):
            if (first := branch.job.experts_from) is not None:
                count = 1 if branch.answer else len(branch.job.prompt) - first
                found[index] = rows[np.asarray(self._decoder.places[index][-count:])]
        return logits, found

    def _admit(self) -> list[NewPrompt]:
        """Start waiting jobs in order of arrival. Even one too large to fit runs, alone."""
        prompts: list[NewPrompt] = []
        tokens = 0
        while self._waiting:
            job = self._waiting[0]
            if not job.is_abandoned:
                branch = _Branch(job, list(range(len(job.streams))))
                prompt = NewPrompt(job.prompt, _reusable(job), job.shares_prefix)
                tokens += self._decoder.cost(prompt)
                too_long = prompts and tokens > _PREFILL_TOKENS
                if too_long or (self._branches and not self._fits([*self._branches, branch])):
                    break
                self._branches.append(branch)
                prompts.append(prompt)
            self._waiting.popleft()
        return prompts

    def _fits(self, branches: list[_Branch]) -> bool:
        """Whether there is room even if every sample forks and runs to the longest limit."""
        jobs = {branch.job for branch in branches}
        samples = sum(len(branch.samples) for branch in branches)
        answer_tokens = samples * max(job.sampling.max_new_tokens for job in jobs)
        copies = len(jobs) if self._decoder.shares_prompts else samples
        prompt_tokens = copies * max(len(job.prompt) for job in jobs)
        has_room = answer_tokens + prompt_tokens <= self._max_cached_tokens
        return samples <= self._max_samples and has_room


def _reusable(job: Request) -> int:
    """The last token gives the logits, and experts are seen only when a token is computed."""
    if not job.shares_prefix:
        return 0
    return len(job.prompt) - 1 if job.experts_from is None else job.experts_from


def _row_to_sample(branch: _Branch) -> RowToSample:
    job = branch.job
    uniforms = [job.streams[index].random() for index in branch.samples]
    return RowToSample(job.sampling, job.record_supports, job.prompt, branch.answer, uniforms)


def _fork(
    branch: _Branch, row: int, tokens: list[int], logprobs: list[float]
) -> list[tuple[_Branch, float]]:
    """A branch for each distinct token that was drawn, with that token's log-probability."""
    if len(set(tokens)) == 1:
        # The usual case, in which the answer need not be copied.
        branch.answer.append(tokens[0])
        branch.parent_row = row
        return [(branch, logprobs[0])]
    children: dict[int, tuple[_Branch, float]] = {}
    for index, token, logprob in zip(branch.samples, tokens, logprobs, strict=True):
        if token not in children:
            children[token] = _Branch(branch.job, [], [*branch.answer, token], row), logprob
        children[token][0].samples.append(index)
    return list(children.values())
