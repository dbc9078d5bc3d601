"""What the batch needs of a model with a KV cache, and the version that suits any model."""

import copy
import inspect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.prefix_tree import Ints


class NewPrompt(NamedTuple):
    ids: Sequence[int]
    # At most this many of its first tokens may come from what was kept, and so skip the model.
    reusable: int = 0
    # Whether it and other such prompts may keep one copy of the cache of what they begin with.
    is_shared: bool = False


class ModelRunner(Protocol):
    # Whether the samples of a group keep one copy of their prompt's cache.
    shares_prompts: bool
    # For each row of the last step, where its new tokens lay among those of the step's passes.
    places: Sequence[Sequence[int] | Ints]

    def advance(
        self, parents: Sequence[int], tokens: Sequence[int], prompts: Sequence[NewPrompt]
    ) -> Tensor:
        """Take one step, and return float32 logits: a row for each token, then for each prompt.

        `tokens[i]` continues row `parents[i]` of the step before. A row that is not named ends,
        and one that is named twice forks.
        """

    def cost(self, prompt: NewPrompt) -> int:
        """How many of its tokens would go through the model."""

    def keep(self, row: int, ids: Sequence[int]) -> None:
        """Keep for later prompts the cache of a row of the last step, which was fed these ids."""

    def forget(self) -> None:
        """Let no later prompt use any cache that exists now."""

    def clear(self) -> None:
        """End all rows, and free their memory."""


class PlainRunner:
    """One forward pass for each row, with the model's own cache."""

    shares_prompts = False

    def __init__(self, policy: CausalLM) -> None:
        self._policy = policy
        # For each row, the ids that it was fed and their cache.
        self._rows: list[tuple[list[int], Any]] = []
        self.places: Sequence[Sequence[int] | Ints] = []
        can_skip = "logits_to_keep" in inspect.signature(policy.model.forward).parameters
        self._last_logits_only = {"logits_to_keep": 1} if can_skip else {}

    def advance(
        self, parents: Sequence[int], tokens: Sequence[int], prompts: Sequence[NewPrompt]
    ) -> Tensor:
        children_left = Counter(parents)
        inputs: list[tuple[list[int], Any]] = []
        for parent, token in zip(parents, tokens, strict=True):
            ids, cache = self._rows[parent]
            children_left[parent] -= 1
            if len(ids) == self._policy.rope_switch:
                # Every position now gets the long frequencies, so the cache is made anew.
                cache = None
            inputs.append(([*ids, token], copy.deepcopy(cache) if children_left[parent] else cache))
        inputs += [(list(prompt.ids), None) for prompt in prompts]
        news = [ids if cache is None else ids[-1:] for ids, cache in inputs]
        ends = accumulate(map(len, news), initial=0)
        self.places = [range(start, end) for start, end in pairwise(ends)]

        self._rows, logits = [], []
        for (ids, cache), new in zip(inputs, news, strict=True):
            fed = torch.tensor([new], device=self._policy.device)
            output = self._policy.model(
                input_ids=fed, cache=cache, use_cache=True, **self._last_logits_only
            )
            self._rows.append((ids, output.cache))
            logits.append(output.logits[0, -1].to(torch.float32, copy=True))
        return torch.stack(logits)

    def cost(self, prompt: NewPrompt) -> int:
        return len(prompt.ids)

    def keep(self, row: int, ids: Sequence[int]) -> None:
        """A model's own cache cannot in general be cut to a prefix, so nothing is kept."""

    def forget(self) -> None:
        pass

    def clear(self) -> None:
        self._rows = []
