"""Samples while they are being generated."""

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.supports import Ids, Supports
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.engine import Chunk


class Draft:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._supports: list[Ids] = []
        self._spans: list[pb.VersionSpan] = []
        self._finish_reason = pb.FINISH_REASON_UNSPECIFIED
        # For streaming: the text sent so far, and where its last piece began and ended.
        self._characters_sent = 0
        self._piece_start = 0
        self._piece_end = 0

    def extend(self, chunk: Chunk) -> None:
        if not self._spans or self._spans[-1].version != chunk.weights.version:
            self._spans.append(
                pb.VersionSpan(version=chunk.weights.version, start=len(self._token_ids))
            )
        self._token_ids += chunk.token_ids
        self._logprobs += chunk.logprobs
        self._supports += chunk.supports
        self._spans[-1].end = len(self._token_ids)
        self._finish_reason = chunk.finish_reason

    def delta(self, chunk: Chunk) -> pb.SampleDelta:
        """What a streaming caller is told of the chunk that was just added."""
        return pb.SampleDelta(
            index=chunk.sample,
            token_ids=chunk.token_ids,
            text=self._new_text(),
            version=chunk.weights.version,
            finish_reason=chunk.finish_reason,
        )

    def to_sample(self, temperature: float) -> pb.Sample:
        return pb.Sample(
            token_ids=self._token_ids,
            text=self._tokenizer.decode_response(self._token_ids),
            finish_reason=self._finish_reason,
            loss_mask=[True] * len(self._token_ids),
            logprobs=self._logprobs,
            version_spans=self._spans,
            supports=Supports.of(self._supports).to_proto() if self._supports else None,
            temperature=temperature,
        )

    def _new_text(self) -> str:
        if self._finish_reason:
            return self._tokenizer.decode_response(self._token_ids)[self._characters_sent :]
        # A token's text depends on the one before it, so decoding starts one piece back.
        known = self._tokenizer.decode(self._token_ids[self._piece_start : self._piece_end])
        longer = self._tokenizer.decode(self._token_ids[self._piece_start :])
        if len(longer) <= len(known) or longer.endswith("\N{REPLACEMENT CHARACTER}"):
            # A character is still incomplete.
            return ""
        self._piece_start, self._piece_end = self._piece_end, len(self._token_ids)
        self._characters_sent += len(longer) - len(known)
        return longer[len(known) :]
