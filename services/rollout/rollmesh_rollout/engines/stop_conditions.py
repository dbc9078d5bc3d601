"""When an answer ends. One rule serves every engine."""

from collections.abc import Sequence
from typing import Protocol

from rollmesh.generation.settings import Sampling
from rollmesh.v1 import generation_pb2 as pb

_STOP_MARGIN_TOKENS = 8


class Vocabulary(Protocol):
    end_token_ids: frozenset[int]

    def decode(self, ids: Sequence[int]) -> str: ...


def finish_reason(
    answer: Sequence[int], sampling: Sampling, vocabulary: Vocabulary
) -> pb.FinishReason.ValueType:
    """Ask after each token."""
    if answer[-1] in vocabulary.end_token_ids or answer[-1] in sampling.stop_token_ids:
        return pb.FINISH_REASON_STOP
    if sampling.stop:
        # A token has at least one byte, so a new match lies within this many.
        reach = max(len(stop.encode()) for stop in sampling.stop) + _STOP_MARGIN_TOKENS
        tail = vocabulary.decode(answer[-reach:])
        if any(stop in tail for stop in sampling.stop):
            return pb.FINISH_REASON_STOP
    if len(answer) == sampling.max_new_tokens:
        return pb.FINISH_REASON_LENGTH
    return pb.FINISH_REASON_UNSPECIFIED
