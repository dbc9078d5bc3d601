"""Attention of one new token in each row, over its prompt and then its own response."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollmesh.models.prefix_tree import Ints

T = TypeVar("T")


class DecodeAttention:
    """One decode step's attention. The rows of one prompt read its keys in one product."""

    def __init__(self, rows: Ints, prompt_count: int, device: torch.device) -> None:
        """Each row has its prompt's place in the cache, that prompt's length, and its own."""
        self._device = device
        self._prompt_count = prompt_count
        self._prompts, prompt_lengths, lengths = rows.T
        self._newest = lengths - 1
        self._prompt_width, self._response_width = int(prompt_lengths.max()), int(lengths.max())

        # How far back each cached key lies from the row's new token. Padding gets less than 0.
        to_prompt_end = prompt_lengths[:, None] - np.arange(self._prompt_width)
        in_prompt = np.where(to_prompt_end > 0, to_prompt_end + self._newest[:, None], -1)
        in_response = self._newest[:, None] - np.arange(self._response_width)
        self._distances = np.concatenate([in_prompt, in_response], axis=1)
        self._memo: dict[tuple[object, ...], Any] = {}

    def attend(
        self,
        inputs: list[Tensor],
        prompt_cache: list[Tensor],
        response_cache: list[Tensor],
        scale: float,
        window: int | None,
    ) -> Tensor:
        """One layer, from inputs of [rows, heads, size] to a result of [1, heads, rows, size]."""
        query, key, value = inputs
        count, heads, size = query.shape
        for stored, new in zip(response_cache, (key, value), strict=True):
            slots = self._once(self._new_slots, *stored.shape[1:3])
            stored.flatten(0, 2).index_copy_(0, slots, new.flatten(0, 1))
        prompt_keys, prompt_values = (
            stored[: self._prompt_count, :, : self._prompt_width].flatten(0, 1)
            for stored in prompt_cache
        )
        keys, values = (s[:count, :, : self._response_width].flatten(0, 1) for s in response_cache)
        to_prompts, to_rows = self._once(self._regrouping, key.shape[1])

        def times_prompt(by_row: Tensor, by_prompt: Tensor) -> Tensor:
            grouped = by_row.index_select(0, to_prompts).view(len(by_prompt), -1, by_row.shape[2])
            product = grouped.bmm(by_prompt).view(len(to_prompts), by_row.shape[1], -1)
            return product.index_select(0, to_rows)

        query = (query * scale).reshape(len(keys), -1, size)
        scores = torch.cat([times_prompt(query, prompt_keys.mT), query.bmm(keys.mT)], dim=-1)
        scores.view(count, heads, -1).masked_fill_(self._once(self._mask, window), -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
        on_prompt, on_response = weights.tensor_split([self._prompt_width], dim=-1)
        output = times_prompt(on_prompt.contiguous(), prompt_values) + on_response.bmm(values)
        return output.view(1, count, heads, -1).transpose(1, 2)

    def _once(self, compute: Callable[..., T], *arguments: int | None) -> T:
        """Memoize for this step, since most layers ask for the same."""
        key = compute.__name__, *arguments
        if key not in self._memo:
            self._memo[key] = compute(*arguments)
        found: T = self._memo[key]
        return found

    def _mask(self, window: int | None) -> Tensor:
        is_too_far = False if window is None else self._distances >= window
        return self._tensor((self._distances < 0) | is_too_far)[:, None]

    def _regrouping(self, heads: int) -> tuple[Tensor, Tensor]:
        """From (row, head) to (prompt, head, place among the prompt's rows), and back."""
        is_member = self._prompts[:, None] == np.arange(self._prompt_count)
        places = is_member.cumsum(0)[is_member] - 1
        width = places.max() + 1
        first_places = (self._prompts[:, None] * heads + np.arange(heads)) * width
        to_rows = (first_places + places[:, None]).ravel()
        # A prompt with fewer rows is padded with row 0, whose results there are never read.
        to_prompts = np.zeros(self._prompt_count * heads * width, np.int64)
        to_prompts[to_rows] = np.arange(to_rows.size)
        return self._tensor(to_prompts), self._tensor(to_rows)

    def _new_slots(self, heads: int, length: int) -> Tensor:
        return self._tensor(
            np.arange(len(self._newest) * heads) * length + self._newest.repeat(heads)
        )

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self._device)
