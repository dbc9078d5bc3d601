"""Draws tokens from logits, and reports the distribution that each was drawn from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from rollmesh.generation.grammar_masks import Bits
from rollmesh.generation.routed_experts import Experts
from rollmesh.generation.sampling_mask import Ids
from rollmesh.generation.settings import Sampling
from rollmesh.models.lm_head import within_masks
from rollmesh_rollout.engines.torch.transfers import padded, to_device, to_host

_SET_IDS = 16
_BLOCK_IDS = 128
_BELOW_ONE = 1 - 1e-15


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
    # A grammar's mask.
    allowed: Bits | None = None
    top_logprobs: int = 0

    @property
    def kind(self) -> tuple[object, ...]:
        """Rows of one kind are sampled together."""
        sampling = self.sampling
        shaping = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        return *shaping, self.record_support, self.top_logprobs


@dataclass(frozen=True, slots=True)
class Draws:
    """The tokens drawn from one row: one for each sample that shares it."""

    tokens: list[int]
    logprobs: list[float]
    support: Ids | None
    # The likeliest ids with their log-probabilities, if any are wanted.
    top_logprobs: tuple[dict[int, float], ...]


def sample(
    logits: Tensor, rows: Sequence[RowToSample], experts: Tensor | None
) -> tuple[list[Draws], Experts | None]:
    """Draw from each row of the float32 `logits`, which are changed in place.

    The host waits for the device once, and that transfer brings the step's `experts` too.
    """
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if row.sampling.logit_changes:
            _change_logits(logits[index], row)
        alike[row.kind].append(index)
    if masks := {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}:
        places = to_device(np.array(list(masks)), logits.device)
        bits = to_device(np.stack(list(masks.values())), logits.device)
        logits.index_copy_(0, places, within_masks(logits.index_select(0, places), bits))

    tensors = []
    for indices in alike.values():
        selected = logits
        if len(alike) > 1:
            selected = logits.index_select(0, to_device(np.array(indices), logits.device))
        uniforms = padded([rows[index].uniforms for index in indices], 0.0, width=1)
        tensors += sample_alike(selected, rows[indices[0]], to_device(uniforms, logits.device))
    arrays = iter(to_host(tensors if experts is None else [*tensors, experts]))

    draws: dict[int, Draws] = {}
    for indices in alike.values():
        draws.update(zip(indices, read_draws([rows[i] for i in indices], arrays), strict=True))
    return [draws[index] for index in range(len(rows))], next(arrays, None)


def sample_alike(logits: Tensor, like: RowToSample, uniforms: Tensor) -> list[Tensor]:
    """Tokens and log-probabilities. If wanted, the likeliest too, and supports with their sizes."""
    logprobs, ids = _distribution(logits, like.sampling)
    places = _inverse_cdf(logprobs.exp(), uniforms)
    drawn = [(places if ids is None else ids.gather(1, places)).int(), logprobs.gather(1, places)]
    if count := min(like.top_logprobs, logprobs.shape[1]):
        best, columns = logprobs.topk(count)
        drawn += [(columns if ids is None else ids.gather(1, columns)).int(), best]
    if not like.record_support:
        return drawn
    assert ids is not None
    return [*drawn, ids.int(), logprobs.isfinite().sum(-1).int()]


def require_finite(logprobs: NDArray[Any]) -> None:
    if not np.isfinite(logprobs).all():
        raise FloatingPointError("the model's logits are not finite")


def read_draws(rows: Sequence[RowToSample], arrays: Iterator[NDArray[Any]]) -> list[Draws]:
    """The draws, from the next arrays, which are those of `sample_alike`."""
    tokens, logprobs = next(arrays), next(arrays)
    require_finite(logprobs)
    tops: list[tuple[dict[int, float], ...]] = [()] * len(rows)
    if rows[0].top_logprobs:
        tops = [
            ({token: value for token, value in zip(*row, strict=True) if value > -np.inf},)
            for row in zip(next(arrays).tolist(), next(arrays).tolist(), strict=True)
        ]
    supports: list[Ids | None] = [None] * len(rows)
    if rows[0].record_support:
        supports = [ids[:size].copy() for ids, size in zip(next(arrays), next(arrays), strict=True)]
    by_row = zip(rows, tokens.tolist(), logprobs.tolist(), supports, tops, strict=True)
    return [
        Draws(ids[: len(row.uniforms)], chosen[: len(row.uniforms)], support, top)
        for row, ids, chosen, support, top in by_row
    ]


def _inverse_cdf(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """The column that each number draws. A long sum is slow, so a block is drawn first."""
    width = probabilities.shape[1]
    if width <= _BLOCK_IDS:
        return _search(probabilities.cumsum(-1, dtype=torch.float64), uniforms)
    if width % _BLOCK_IDS:
        probabilities = pad(probabilities, (0, -width % _BLOCK_IDS))
    blocks = probabilities.unflatten(1, (-1, _BLOCK_IDS))
    ends = blocks.sum(-1).cumsum(-1, dtype=torch.float64)
    block = _search(ends, uniforms)
    start = pad(ends, (1, 0)).gather(1, block)
    within = (uniforms * ends[:, -1:] - start) / (ends.gather(1, block) - start)
    drawn = blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK_IDS))
    places = _search(drawn.cumsum(-1, dtype=torch.float64), within[..., None])[..., 0]
    return (block * _BLOCK_IDS + places).clamp_(max=width - 1)


def _search(cumulative: Tensor, shares: Tensor) -> Tensor:
    """The first place where the sum passes each share of the whole, so never one that adds 0."""
    thresholds = shares.clamp(0, _BELOW_ONE) * cumulative[..., -1:]
    # Among NaNs it finds none, and an index out of range would be the end of a CUDA context.
    places = torch.searchsorted(cumulative, thresholds, right=True)
    return places.clamp_(max=cumulative.shape[-1] - 1)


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
    kept, ids = _top_k(logits, min(sampling.top_k or vocabulary, vocabulary))
    kept = kept / sampling.temperature
    probabilities = kept.softmax(-1)
    if sampling.top_p and "top_p" in sampling.truncations:
        mass_before = probabilities.cumsum(-1)[:, :-1]
        kept[:, 1:].masked_fill_(mass_before >= sampling.top_p, -torch.inf)
    if sampling.min_p:
        kept.masked_fill_(probabilities < sampling.min_p * probabilities[:, :1], -torch.inf)
    return kept.log_softmax(-1), ids


def _top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`. A CPU's is slow, so there it gets only the sets of ids with the highest maxima."""
    sets, rest = divmod(logits.shape[1], _SET_IDS)
    if not logits.is_cpu or rest or sets < 4 * count:
        return logits.topk(count)
    by_set = logits.unflatten(1, (_SET_IDS, sets))
    best = by_set.amax(1).topk(count, sorted=False).indices
    kept, places = by_set.gather(2, best[:, None].expand(-1, _SET_IDS, -1)).flatten(1).topk(count)
    return kept, places // count * sets + best.gather(1, places % count)


def _change_logits(logits: Tensor, row: RowToSample) -> None:
    """Apply the penalties and the logit bias. The host finds the ids, whose number varies."""
    sampling, device = row.sampling, logits.device
    if (penalty := sampling.repetition_penalty) != 1:
        seen = to_device(np.unique([*row.prompt, *row.response]), device)
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)

    def shift(ids: NDArray[Any], amounts: NDArray[Any]) -> None:
        logits.index_add_(0, to_device(ids, device), to_device(amounts.astype(np.float32), device))

    if row.response and (sampling.presence_penalty or sampling.frequency_penalty):
        ids, counts = np.unique(row.response, return_counts=True)
        shift(ids, -(sampling.presence_penalty + sampling.frequency_penalty * counts))
    if bias := sampling.logit_bias:
        shift(np.array(list(bias)), np.array(list(bias.values())))
