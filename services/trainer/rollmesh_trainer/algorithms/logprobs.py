"""Log-probabilities of sampled tokens, normalised as the sampler normalised them, and exact KLs.

Logits exist for one chunk of tokens at a time, and are made again in the backward pass.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollmesh.models.lm_head import LMHead
from rollmesh_trainer.backends.frozen_model import HiddenStates
from rollmesh_trainer.batching.micro_batch import MicroBatch
from rollmesh_trainer.batching.sequence import TrainSequence

_CHUNK_TOKENS = 256


class Against(NamedTuple):
    """The policy beside an anchor, both over the whole vocabulary."""

    # The exact KL from the policy to the anchor.
    kl: Tensor
    # The anchor's, of the sampled token.
    logprobs: Tensor


@dataclass(frozen=True)
class Scores:
    """One entry for each sampled token of some rows, in order."""

    logprobs: Tensor
    entropies: Tensor
    against: dict[str, Against]


def compute_logprobs(
    batch: MicroBatch,
    policy: HiddenStates,
    frozen_models: Mapping[str, HiddenStates],
    *,
    trains_entropy: bool = False,
) -> Scores:
    rows, device = batch.rows, policy.hidden_states.device
    nodes = torch.from_numpy(batch.logit_positions).to(device)
    labels = torch.from_numpy(np.concatenate([row.labels for row in rows])).to(device)
    temperatures = per_token([row.temperature for row in rows], rows, device)[:, None]
    chunks = [slice(start, start + _CHUNK_TOKENS) for start in range(0, len(nodes), _CHUNK_TOKENS)]

    supports: Iterable[_OnSupports | None] = [None] * len(chunks)
    if rows[0].support_ids is not None:
        supports = _on_supports(policy.head, rows, labels, chunks)
    parts = policy.hidden_states[nodes].split(_CHUNK_TOKENS)
    pieces = []
    for chunk, part, on_supports in zip(chunks, parts, supports, strict=True):
        scorer = _ChunkScorer(
            policy.head,
            on_supports,
            list(frozen_models.values()),
            nodes[chunk],
            labels[chunk],
            temperatures[chunk],
            trains_entropy,
        )
        pieces.append(checkpoint(scorer, part, use_reentrant=False))
    logprobs, entropies, *rest = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    against = dict(zip(frozen_models, map(Against, rest[::2], rest[1::2]), strict=True))
    return Scores(logprobs, entropies, against)


def per_token(
    values: Sequence[float], rows: Sequence[TrainSequence], device: torch.device
) -> Tensor:
    """Repeat each row's value for each of its sampled tokens."""
    repeated = np.repeat(np.array(values, np.float32), [len(row.labels) for row in rows])
    return torch.from_numpy(repeated).to(device)


@dataclass(frozen=True)
class _OnSupports:
    """Makes the logits of a chunk's supports alone."""

    head: LMHead
    wanted: Tensor
    padded: Tensor
    in_support: Tensor
    target_columns: Tensor

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.head.restricted(self.wanted)(hidden_states).gather(1, self.padded)
        return logits.masked_fill(~self.in_support, -torch.inf)


@dataclass(frozen=True)
class _ChunkScorer:
    head: LMHead
    on_supports: _OnSupports | None
    frozen_models: list[HiddenStates]
    nodes: Tensor
    labels: Tensor
    temperatures: Tensor
    trains_entropy: bool

    def __call__(self, hidden_states: Tensor) -> list[Tensor]:
        """The log-probabilities, the entropies, and the fields of `Against` for each anchor."""
        if self.on_supports is None:
            logprobs = whole = self._normalised(self.head(hidden_states))
            columns = self.labels
        else:
            logprobs = self._normalised(self.on_supports.logits(hidden_states))
            columns = self.on_supports.target_columns
            if self.frozen_models:
                whole = self._normalised(self.head(hidden_states))
        with torch.set_grad_enabled(self.trains_entropy and torch.is_grad_enabled()):
            # Outside a support, 0 times -inf would be NaN.
            entropies = -(logprobs.exp() * logprobs.nan_to_num(torch.nan, neginf=0.0)).sum(-1)
        scores = [_at(logprobs, columns), entropies]
        for frozen_model in self.frozen_models:
            scores += self._against(whole, frozen_model)
        return scores

    def _against(self, policy: Tensor, frozen_model: HiddenStates) -> Against:
        with torch.no_grad():
            # The ids that only one of two output layers has are padding, and are left out.
            theirs = self._normalised(
                frozen_model.head(frozen_model.hidden_states[self.nodes])[:, : policy.shape[1]]
            )
        if (width := theirs.shape[1]) < policy.shape[1]:
            policy = policy[:, :width].log_softmax(-1)
        kl = (policy.exp() * (policy - theirs)).sum(-1)
        return Against(kl, _at(theirs, self.labels.clamp(max=width - 1)))

    def _normalised(self, logits: Tensor) -> Tensor:
        return (logits / self.temperatures).log_softmax(-1)


def _at(logprobs: Tensor, columns: Tensor) -> Tensor:
    return logprobs.gather(1, columns[:, None])[:, 0]


def _on_supports(
    head: LMHead, rows: Sequence[TrainSequence], labels: Tensor, chunks: Sequence[slice]
) -> Iterator[_OnSupports]:
    device = labels.device
    all_ids = np.concatenate([row.support_ids for row in rows if row.support_ids is not None])
    all_sizes = np.concatenate([row.support_sizes for row in rows if row.support_sizes is not None])
    offsets = np.concatenate([[0], all_sizes.cumsum()])
    # The output layer is read once for all chunks, since each read costs a dense gradient.
    union = torch.from_numpy(np.flatnonzero(np.bincount(all_ids))).to(device)
    union_head = head.restricted(union)

    for chunk in chunks:
        sizes = torch.from_numpy(all_sizes[chunk]).to(device)
        start = offsets[chunk.start]
        ids = torch.from_numpy(all_ids[start : start + int(sizes.sum())]).to(device, torch.long)
        chunk_union, columns = ids.unique(return_inverse=True)
        in_support = torch.arange(int(sizes.max()), device=device) < sizes[:, None]
        padded = torch.zeros_like(in_support, dtype=torch.long).masked_scatter_(in_support, columns)
        is_target = (chunk_union[padded] == labels[chunk, None]) & in_support
        wanted = torch.searchsorted(union, chunk_union)
        yield _OnSupports(union_head, wanted, padded, in_support, is_target.int().argmax(-1))
