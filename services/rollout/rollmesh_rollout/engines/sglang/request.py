"""One answer, as SGLang is asked for it and as it streams it."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import Internal
from rollmesh.generation.settings import Sampling
from rollmesh.limits import MAX_SUPPORT
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.sglang.routed_experts import ExpertLog
from rollmesh_rollout.engines.stop_conditions import finish_reason


@dataclass
class RequestState:
    """It can take several requests: one that a weight update ends is continued by the next."""

    index: int
    prompt: Sequence[int]
    seed: int
    sampling: Sampling
    record_supports: bool
    tokenizer: Tokenizer
    experts: ExpertLog | None
    token_ids: list[int] = field(default_factory=list)
    has_all_tokens: bool = False
    # The last token waits here for the rows of experts.
    _last_chunk: Chunk | None = None

    @property
    def is_finished(self) -> bool:
        return self.has_all_tokens and self._last_chunk is None

    @property
    def _wants_mask(self) -> bool:
        """Only with the mask are log-probabilities normalised as the token was drawn."""
        top_k = self.sampling.top_k
        return self.sampling.temperature == 0 or (top_k is not None and top_k <= MAX_SUPPORT)

    def request(self) -> dict[str, Any]:
        """Every setting is given, since SGLang would fill a gap from the model's defaults."""
        sampling, tokenizer = self.sampling, self.tokenizer
        bias = {str(token): shift for token, shift in sampling.logit_bias.items()}
        # A request for nothing but missing rows feeds the same tokens, and its sample is ignored.
        fed = self.token_ids[:-1] if self.has_all_tokens else self.token_ids
        wanted = 1 if self.has_all_tokens else sampling.max_new_tokens - len(fed)
        return {
            **(self.experts.request_fields() if self.experts else {}),
            # An abort ends every request whose id begins with its own, so all have one length.
            "rid": uuid.uuid4().hex,
            "input_ids": [*self.prompt, *fed],
            "return_logprob": not self._wants_mask,
            "return_sampling_mask": self._wants_mask,
            "sampling_params": {
                "max_new_tokens": wanted,
                "temperature": sampling.temperature,
                "top_k": min(sampling.top_k, tokenizer.vocabulary_size) if sampling.top_k else -1,
                "top_p": sampling.top_p or 1.0,
                "min_p": sampling.min_p or 0.0,
                "repetition_penalty": sampling.repetition_penalty,
                "presence_penalty": sampling.presence_penalty,
                "frequency_penalty": sampling.frequency_penalty,
                "logit_bias": bias or None,
                "stop_token_ids": sorted({*tokenizer.end_token_ids, *sampling.stop_token_ids}),
                # It is hashed with the position, so a continuation keeps to the same stream.
                "sampling_seed": self.seed % 2**63,
            },
        }

    def take(self, event: dict[str, Any], skip: int, weights: pb.WeightsId) -> Iterator[Chunk]:
        """The event's tokens from `skip` on, up to the one that ends the answer by our own rule."""
        tokens, facts = event["output_ids"], event["meta_info"]
        if len(tokens) <= skip or self.has_all_tokens:
            return
        supports: list[Any] = [None] * len(tokens)
        if self._wants_mask:
            logprobs = facts["output_token_sampling_logprobs"]
            supports = facts["output_token_sampling_mask"]
        else:
            logprobs = [logprob for logprob, *_ in facts["output_token_logprobs"]]
        if not len(tokens) == len(logprobs) == len(supports):
            raise Internal("SGLang's tokens, log-probabilities and supports differ in number")

        for token, logprob, support in list(zip(tokens, logprobs, supports, strict=True))[skip:]:
            if logprob is None or not math.isfinite(logprob):
                raise Internal("the engine failed: its logits are not finite")
            if self._wants_mask and token not in (support or ()):
                raise Internal("SGLang sampled a token outside the support that it reported")
            self.token_ids.append(token)
            reason = finish_reason(self.token_ids, self.sampling, self.tokenizer)
            self.has_all_tokens = bool(reason)
            recorded = [np.array(support, np.int32)] if self.record_supports else []
            chunk = Chunk(self.index, [token], [logprob], recorded, weights, reason)
            if self.experts and reason:
                self._last_chunk = chunk
            else:
                yield chunk
            if reason:
                return

    def take_experts(self, last_event: dict[str, Any]) -> Iterator[Chunk]:
        """Yields the answer's last chunk, with all rows, once they are all in."""
        if self.experts is None or not self.token_ids:
            return
        end = len(self.prompt) + len(self.token_ids) - 1
        self.experts.take(last_event["meta_info"], end)
        if self._last_chunk and self.experts.next_row == end:
            chunk, self._last_chunk = self._last_chunk, None
            yield replace(chunk, experts=np.concatenate(self.experts.parts))
