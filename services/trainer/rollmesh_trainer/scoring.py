"""Log-probabilities of sampled tokens, normalised as the sampler normalised them.

Logits exist for one chunk of tokens at a time, and are made again in the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollmesh.policy.heads import Head
from rollmesh_trainer.rows import Row

_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class Scores:
    """One entry for each sampled token of some rows, in order."""

    logprobs: Tensor
    entropies: Tensor


def score_tokens(features: Tensor, nodes: Tensor, head: Head, rows: Sequence[Row]) -> Scores:
    """`features[nodes[i]]` predicts the i-th sampled token of the rows."""
    device = features.device
    targets = torch.from_numpy(np.concatenate([row.targets for row in rows])).to(device)
    temperatures = per_token([row.temperature for row in rows], rows, device)[:, None]
    chunks = [slice(start, start + _CHUNK_TOKENS) for start in range(0, len(nodes), _CHUNK_TOKENS)]

    distributions: Iterator[tuple[Callable[[Tensor], Tensor], Tensor]]
    if rows[0].support_ids is None:
        distributions = ((head, targets[chunk]) for chunk in chunks)
    else:
        distributions = _on_supports(head, rows, targets, chunks)

    pieces = [
        checkpoint(_score_chunk, to_logits, part, columns, temperatures[chunk], use_reentrant=False)
        for chunk, part, (to_logits, columns) in zip(
            chunks, features[nodes].split(_CHUNK_TOKENS), distributions, strict=True
        )
    ]
    logprobs, entropies = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    return Scores(logprobs, entropies)


def per_token(values: Sequence[float], rows: Sequence[Row], device: torch.device) -> Tensor:
    """Repeat each row's value for each of its sampled tokens."""
    repeated = np.repeat(np.array(values, np.float32), [len(row.targets) for row in rows])
    return torch.from_numpy(repeated).to(device)


def _score_chunk(
    to_logits: Callable[[Tensor], Tensor], features: Tensor, columns: Tensor, temperatures: Tensor
) -> tuple[Tensor, Tensor]:
    logprobs = (to_logits(features) / temperatures).log_softmax(-1)
    entropies = torch.special.entr(logprobs.detach().exp()).sum(-1)
    return logprobs.gather(1, columns[:, None])[:, 0], entropies


def _on_supports(
    head: Head, rows: Sequence[Row], targets: Tensor, chunks: Sequence[slice]
) -> Iterator[tuple[Callable[[Tensor], Tensor], Tensor]]:
    """For each chunk: how to make the logits of its supports alone, and the targets' columns."""
    device = targets.device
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
        is_target = (chunk_union[padded] == targets[chunk, None]) & in_support
        wanted = torch.searchsorted(union, chunk_union)
        yield _SupportLogits(union_head, wanted, padded, in_support), is_target.int().argmax(-1)


@dataclass(frozen=True)
class _SupportLogits:
    head: Head
    wanted: Tensor
    padded: Tensor
    in_support: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        logits = self.head.restricted(self.wanted)(features).gather(1, self.padded)
        return logits.masked_fill(~self.in_support, -torch.inf)
