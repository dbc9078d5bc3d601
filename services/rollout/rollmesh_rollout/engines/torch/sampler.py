"""Draws tokens from logits, and reports the distribution that each was drawn from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollmesh.generation.sampling_mask import Ids
from rollmesh.generation.settings import Sampling


@dataclass(frozen=True, slots=True)
class RowToSample:
    """What the sampler needs to know of one row of logits."""

    sampling: Sampling
    record_support: bool
    prompt: Sequence[int]
    response: Sequence[int]
    # A number from [0, 1) for each sample that shares this row. Each comes from that sample's own
    # stream, so what a sample draws does not depend on what else is in the batch.
    uniforms: list[float]


@dataclass(frozen=True, slots=True)
class Draws:
    """The tokens drawn from one row: one for each sample that shares it."""

    tokens: list[int]
    logprobs: list[float]
    support: Ids | None


def sample(logits: Tensor, rows: Sequence[RowToSample]) -> list[Draws]:
    """Draw from each row of the float32 `logits`, which are changed in place."""
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        sampling = row.sampling
        if sampling.logit_changes:
            _change_logits(logits[index], row)
        key = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        alike[*key, row.record_support].append(index)

    draws: dict[int, Draws] = {}
    for indices in alike.values():
        selected = logits if len(indices) == len(rows) else logits[indices]
        drawn = _sample_alike(selected, [rows[index] for index in indices])
        draws.update(zip(indices, drawn, strict=True))
    return [draws[index] for index in range(len(rows))]


def _sample_alike(logits: Tensor, rows: Sequence[RowToSample]) -> list[Draws]:
    logprobs, ids = _distribution(logits, rows[0].sampling)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")

    width = max(len(row.uniforms) for row in rows)
    padded = [row.uniforms + [0.0] * (width - len(row.uniforms)) for row in rows]
    uniforms = torch.tensor(padded, dtype=torch.float64, device=logits.device)
    # The first place where the sum passes the threshold, so never a token of probability 0.
    thresholds = uniforms.clamp(max=1 - 1e-15) * totals
    places = torch.searchsorted(cumulative, thresholds, right=True)
    tokens = (places if ids is None else ids.gather(1, places)).tolist()
    chosen = logprobs.gather(1, places).tolist()

    supports: list[Ids | None] = [None] * len(rows)
    if rows[0].record_support:
        assert ids is not None
        sizes = logprobs.isfinite().sum(-1).tolist()
        candidates = ids.cpu().numpy()
        supports = [candidates[i, :size].astype(np.int32) for i, size in enumerate(sizes)]
    return [
        Draws(tokens[i][: len(row.uniforms)], chosen[i][: len(row.uniforms)], supports[i])
        for i, row in enumerate(rows)
    ]


def _distribution(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities, and the id of each column unless they span the vocabulary in order.

    With ids, the likeliest come first, and the truncated ones are -inf.
    """
    if sampling.temperature == 0:
        best, ids = logits.max(-1, keepdim=True)
        return best.log_softmax(-1), ids
    if not sampling.truncations:
        return (logits / sampling.temperature).log_softmax(-1), None

    vocabulary = logits.shape[-1]
    kept, ids = logits.topk(min(sampling.top_k or vocabulary, vocabulary))
    kept = kept / sampling.temperature
    probabilities = kept.softmax(-1)
    if sampling.top_p and "top_p" in sampling.truncations:
        mass_before = probabilities.cumsum(-1)[:, :-1]
        kept[:, 1:].masked_fill_(mass_before >= sampling.top_p, -torch.inf)
    if sampling.min_p:
        kept.masked_fill_(probabilities < sampling.min_p * probabilities[:, :1], -torch.inf)
    return kept.log_softmax(-1), ids


def _change_logits(logits: Tensor, row: RowToSample) -> None:
    """Apply the penalties and the logit bias."""
    sampling, device = row.sampling, logits.device
    seen = torch.tensor([*row.prompt, *row.response], device=device).unique()
    penalty = sampling.repetition_penalty
    logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)

    response = torch.tensor(row.response, dtype=torch.long, device=device)
    ids, counts = response.unique(return_counts=True)
    logits[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts

    if bias := sampling.logit_bias:
        logits[list(bias)] += torch.tensor(list(bias.values()), device=device)
