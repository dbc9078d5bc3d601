"""Samples as the arrays that a training backend takes. Nothing is tokenized here."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollmesh.generation.supports import Ids, Supports
from rollmesh.policy.tree import Ints
from rollmesh.v1 import generation_pb2 as pb


@dataclass(frozen=True, eq=False)
class Row:
    # The model's input. It ends before the last sampled token, which predicts nothing.
    inputs: Ints
    # All the rest has one entry for each sampled token.
    # The place in `inputs` whose output predicts it.
    predictors: Ints
    targets: Ints
    behaviour_logprobs: NDArray[np.float32]
    # Both None when the sampling mask is off.
    support_ids: Ids | None
    support_sizes: Ints | None
    temperature: float

    @classmethod
    def of(cls, group: pb.Group, sample: pb.Sample, *, replay_mask: bool) -> Self:
        prompt = sample.prompt_token_ids or group.prompt_token_ids
        tokens = np.array([*prompt, *sample.token_ids], np.int64)
        sampled = np.flatnonzero(np.array(sample.loss_mask))
        places = len(prompt) + sampled
        supports = Supports.from_proto(sample.supports) if replay_mask else None
        return cls(
            inputs=tokens[: places[-1]],
            predictors=places - 1,
            targets=tokens[places],
            behaviour_logprobs=np.array(sample.logprobs, np.float32)[sampled],
            support_ids=supports.ids if supports else None,
            support_sizes=supports.sizes[sampled] if supports else None,
            temperature=sample.temperature,
        )
