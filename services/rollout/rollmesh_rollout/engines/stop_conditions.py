"""When a response ends. One rule serves every engine."""

from collections.abc import Sequence
from typing import Protocol

from rollmesh.generation.settings import Sampling
from rollmesh.v1 import generation_pb2 as pb

_STOP_MARGIN_TOKENS = 8


class Vocabulary(Protocol):
    """The part of a tokenizer that the rule needs."""

    end_token_ids: frozenset[int]

    def decode(self, ids: Sequence[int]) -> str: ...


def finish_reason(
    response: Sequence[int], sampling: Sampling, vocabulary: Vocabulary
) -> pb.FinishReason.ValueType:
    """Why the response ends at its last token, or UNSPECIFIED if it goes on."""
    if response[-1] in vocabulary.end_token_ids or response[-1] in sampling.stop_token_ids:
        return pb.FINISH_REASON_STOP
    if sampling.stop:
        # A token has at least one byte, so a new match lies within this many.
        window = max(len(stop.encode()) for stop in sampling.stop) + _STOP_MARGIN_TOKENS
        tail = vocabulary.decode(response[-window:])
        if any(stop in tail for stop in sampling.stop):
            return pb.FINISH_REASON_STOP
    if len(response) == sampling.max_new_tokens:
        return pb.FINISH_REASON_LENGTH
    return pb.FINISH_REASON_UNSPECIFIED
