"""A request to the torch engine, and the branches into which its samples part."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from rollmesh.generation.grammar_masks import Bits, compressed
from rollmesh.generation.model_input import ModelInput
from rollmesh.generation.routed_experts import Experts
from rollmesh.generation.settings import Sampling
from rollmesh_rollout.engines.base import Guide
from rollmesh_rollout.engines.torch.drafts import Drafter
from rollmesh_rollout.engines.torch.sampler import RowToSample


@dataclass(eq=False)
class Request:
    """One call of `generate`: a prompt, and a random stream for each of its samples."""

    prompt: ModelInput
    rngs: list[np.random.Generator]
    sampling: Sampling
    record_supports: bool
    # The first token of the prompt whose experts are recorded. None records none.
    experts_from: int | None
    # Whether it uses the prefix cache.
    shares_prefix: bool
    # One with a grammar has a single sample.
    guide: Guide = field(default_factory=Guide)
    # Its grammar's masks, compressed, by their hash. Most tokens repeat one.
    masks: dict[int, bytes] = field(default_factory=dict)
    # Set when it has failed, or from another thread when the caller has gone.
    is_abandoned: bool = False
    # Only while the engine speculates for it.
    drafter: Drafter | None = None
    _uniforms: dict[int, "array[float]"] = field(default_factory=dict, init=False)

    @property
    def kind(self) -> tuple[object, ...]:
        return RowToSample(self.sampling, self.record_supports, (), (), []).kind

    @property
    def needs_host(self) -> bool:
        """Whether the host has work to do, or more than supports to record, for each token."""
        guide, records = self.guide, self.experts_from is not None
        return bool(self.sampling.logit_changes or guide.grammar or guide.top_logprobs or records)

    def uniforms(self, sample: int, start: int, count: int) -> Sequence[float]:
        """The random numbers that draw those tokens of the sample, however often it is asked."""
        drawn = self._uniforms.setdefault(sample, array("d"))
        while len(drawn) < start + count:
            drawn.frombytes(self.rngs[sample].random(64).tobytes())
        return drawn[start : start + count]


@dataclass(eq=False, slots=True)
class Branch:
    """The samples of a request that have drawn the same tokens so far. They share one row."""

    request: Request
    samples: list[int]
    response: list[int] = field(default_factory=list)
    # The runner's, while it runs.
    row: Any = None
    # Its prompt and response, while those are being prefilled.
    prefill: Sequence[int] = ()
    # Recorded in the steps of that prefill, and sent with the next token.
    experts: list[Experts] = field(default_factory=list)
    # The tokens that this step guesses to follow the response.
    draft: Sequence[int] = ()

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.response)

    @property
    def first_wanted(self) -> int:
        """The first token that must be computed. The last gives the logits, and others experts."""
        first = self.request.experts_from
        return self.length - 1 if first is None or self.response else first


def rows_to_sample(branch: Branch) -> list[RowToSample]:
    """The row after its response, and one after each token of its draft."""
    request, response, draft = branch.request, branch.response, branch.draft
    # Amid its prefill it draws nothing.
    samples = branch.samples if branch.row.fed >= branch.length else []
    grammar = request.guide.grammar
    return [
        RowToSample(
            request.sampling,
            request.record_supports,
            request.prompt.token_ids,
            [*response, *draft[:depth]] if depth and request.sampling.logit_changes else response,
            [request.uniforms(index, len(response) + depth, 1)[0] for index in samples],
            grammar.allowed() if grammar and samples else None,
            request.guide.top_logprobs,
        )
        for depth in range(1 + len(draft))
    ]


def recorded_mask(request: Request, allowed: Bits | None) -> tuple[bytes, ...]:
    """The mask that a token was drawn under, if that is to be recorded."""
    if allowed is None or not request.guide.records_masks:
        return ()
    if (key := xxhash.xxh3_128_intdigest(allowed.data)) not in request.masks:
        request.masks[key] = compressed(allowed)
    return (request.masks[key],)


def fork(branch: Branch, tokens: list[int], logprobs: list[float]) -> list[tuple[Branch, float]]:
    """A branch for each distinct token that was drawn, with that token's log-probability."""
    if len(set(tokens)) == 1:
        # The usual case, in which the response need not be copied.
        branch.response.append(tokens[0])
        return [(branch, logprobs[0])]
    children: dict[int, tuple[Branch, float]] = {}
    for index, token, logprob in zip(branch.samples, tokens, logprobs, strict=True):
        if token not in children:
            children[token] = Branch(branch.request, [], [*branch.response, token]), logprob
        children[token][0].samples.append(index)
    return list(children.values())
