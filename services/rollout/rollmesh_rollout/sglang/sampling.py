"""One answer, as SGLang is asked for it and as it streams it."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import Internal
from rollmesh.generation.settings import Sampling
from rollmesh.limits import MAX_SUPPORT
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.engine import Chunk
from rollmesh_rollout.stopping import finish_reason


@dataclass
class Answer:
    """It can take several requests: one that a weight update ends is continued by the next."""

    index: int
    prompt: Sequence[int]
    seed: int
    sampling: Sampling
    record_supports: bool
    tokenizer: Tokenizer
    token_ids: list[int] = field(default_factory=list)
    is_finished: bool = False

    @property
    def _wants_mask(self) -> bool:
        """Only with the mask are log-probabilities normalised as the token was drawn."""
        top_k = self.sampling.top_k
        return self.sampling.temperature == 0 or (top_k is not None and top_k <= MAX_SUPPORT)

    def request(self) -> dict[str, Any]:
        """Every setting is given, since SGLang would fill a gap from the model's defaults."""
        sampling, tokenizer = self.sampling, self.tokenizer
        bias = {str(token): shift for token, shift in sampling.logit_bias.items()}
        return {
            # An abort ends every request whose id begins with its own, so all have one length.
            "rid": uuid.uuid4().hex,
            "input_ids": [*self.prompt, *self.token_ids],
            "return_logprob": not self._wants_mask,
            "return_sampling_mask": self._wants_mask,
            "sampling_params": {
                "max_new_tokens": sampling.max_new_tokens - len(self.token_ids),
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
        if len(tokens) <= skip:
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
            self.is_finished = bool(reason)
            recorded = [np.array(support, np.int32)] if self.record_supports else []
            yield Chunk(self.index, [token], [logprob], recorded, weights, reason)
            if self.is_finished:
                return
