"""The `ModelRunner` protocol, and a slow runner that suits any model."""

import copy
import inspect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rollmesh.generation.model_input import ModelInput
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.prefix_tree import Ints


class Prefill(NamedTuple):
    """A prompt that enters the batch."""

    input: ModelInput
    # At most this many of its first tokens may come from the prefix cache, and so skip the model.
    reusable: int = 0
    # Whether it and other such prompts may keep one copy of the cache of what they begin with.
    is_shared: bool = False

    @property
    def reusable_keys(self) -> Sequence[int]:
        return self.input.prefix_keys[: self.reusable]


class ModelRunner(Protocol):
    """A model with its KV cache, advanced one step at a time. Each sequence is a row."""

    # Whether the samples of a group keep one copy of their prompt's cache.
    shares_prompts: bool
    # For each row of the last step, where its new tokens lay among those of the step's passes.
    places: Sequence[Sequence[int] | Ints]

    def advance(
        self, parents: Sequence[int], tokens: Sequence[int], prompts: Sequence[Prefill]
    ) -> Tensor:
        """Take one step, and return float32 logits: a row for each token, then for each prompt.

        `tokens[i]` continues row `parents[i]` of the step before. A row that is not named ends,
        and one that is named twice forks.
        """

    def uncached_tokens(self, prompt: Prefill) -> int:
        """How many of its tokens would go through the model."""

    def cache_prefix(self, row: int, fed: ModelInput) -> None:
        """Add to the prefix cache a row of the last step, which has been fed this input."""

    def reset_prefix_cache(self) -> None:
        """Let no later prompt use any cache that exists now."""

    def clear(self) -> None:
        """End all rows, and free their memory."""


class PlainRunner:
    """A `ModelRunner` with one forward pass for each row, on the model's own cache."""

    shares_prompts = False

    def __init__(self, causal_lm: CausalLM) -> None:
        self._causal_lm = causal_lm
        # For each row, the ids that it was fed and their cache.
        self._rows: list[tuple[list[int], Any]] = []
        self.places: Sequence[Sequence[int] | Ints] = []
        can_skip = "logits_to_keep" in inspect.signature(causal_lm.model.forward).parameters
        self._last_logits_only = {"logits_to_keep": 1} if can_skip else {}

    def advance(
        self, parents: Sequence[int], tokens: Sequence[int], prompts: Sequence[Prefill]
    ) -> Tensor:
        children_left = Counter(parents)
        inputs: list[tuple[list[int], Any]] = []
        for parent, token in zip(parents, tokens, strict=True):
            ids, cache = self._rows[parent]
            children_left[parent] -= 1
            if len(ids) == self._causal_lm.rope_switch:
                # Every position now gets the long frequencies, so the cache is made anew.
                cache = None
            inputs.append(([*ids, token], copy.deepcopy(cache) if children_left[parent] else cache))
        inputs += [(list(prompt.input.token_ids), None) for prompt in prompts]
        uncached = [ids if cache is None else ids[-1:] for ids, cache in inputs]
        ends = accumulate(map(len, uncached), initial=0)
        self.places = [range(start, end) for start, end in pairwise(ends)]

        self._rows, logits = [], []
        for (ids, cache), new in zip(inputs, uncached, strict=True):
            fed = torch.tensor([new], device=self._causal_lm.device)
            output = self._causal_lm.model(
                input_ids=fed, cache=cache, use_cache=True, **self._last_logits_only
            )
            self._rows.append((ids, output.cache))
            logits.append(output.logits[0, -1].to(torch.float32, copy=True))
        return torch.stack(logits)

    def uncached_tokens(self, prompt: Prefill) -> int:
        return len(prompt.input)

    def cache_prefix(self, row: int, fed: ModelInput) -> None:
        """A model's own cache cannot in general be cut to a prefix, so nothing is cached."""

    def reset_prefix_cache(self) -> None:
        pass

    def clear(self) -> None:
        self._rows = []
