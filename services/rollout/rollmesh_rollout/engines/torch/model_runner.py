"""The `ModelRunner` protocol, and a slow runner that suits any model."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rollmesh.generation.images import ImageSpan
from rollmesh.generation.model_input import ModelInput, Run
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.routing_replay import RoutingReplay
from rollmesh_rollout.engines.torch.transfers import to_device

# Hidden states or logits, and the experts of each token that was computed, if they are recorded.
Outputs = tuple[Tensor, Tensor | None]


class Prefill(NamedTuple):
    """A sequence that enters the batch: a prompt, and what an evicted sample had drawn."""

    input: ModelInput
    prompt_length: int
    # At most this many of its first tokens may have been computed by past steps.
    reusable: int = 0
    # Whether it uses the prefix cache.
    is_shared: bool = False


class Row(Protocol):
    """A sequence in a runner's KV cache."""

    # How many of its tokens need not be fed to the model any more.
    fed: int


R = TypeVar("R", bound=Row)


class ModelRunner(Protocol[R]):
    """A model with its KV cache, advanced one step at a time."""

    # Whether a row's input may be fed over several steps.
    can_chunk: bool
    can_rewind: bool

    @property
    def free_tokens(self) -> int:
        """How many more tokens its rows may have."""

    def start(self, prefill: Prefill, spare: int) -> R | None:
        """A row with room for the input, or None if that would not leave `spare` tokens free.

        It may count on the rows before it getting the rest of their input in the next step.
        """

    def fork(self, row: R) -> R:
        """A second row with the same tokens."""

    def end(self, row: R) -> None:
        """Give back a row's cache."""

    def advance(
        self,
        feeds: Sequence[tuple[R, Sequence[int]]],
        routing: RoutingReplay | None,
        drawn: Tensor | None = None,
    ) -> Outputs:
        """Feed every row its next tokens, and return the float32 logits after each feed's last.

        With `can_rewind`, a row that decodes may have several feeds, of one token each. And if
        all feeds have one token, `drawn` may give those in their place.
        """

    def rewind(self, row: R, count: int) -> None:
        """Take back the row's last tokens, which the last step fed."""

    def places(self, row: R, start: int) -> Sequence[int]:
        """Where the row's tokens from `start` on lie among the last step's, if that had them."""

    def cache_prefix(self, row: R, fed: ModelInput) -> None:
        """Add to the prefix cache a row that has been fed this input."""

    def reset_prefix_cache(self) -> None:
        """Let no later row use any cache that exists now."""

    def clear(self) -> None:
        """End all rows, and free all memory."""


def recorded(routing: RoutingReplay | None, work: Callable[[], Tensor]) -> Outputs:
    """The result of `work`, and with `routing` the experts that it chose."""
    return routing.record_on_device(work) if routing else (work(), None)


@dataclass(eq=False)
class _PlainRow:
    room: int
    ids: list[int]
    images: Sequence[ImageSpan]
    fed: int = 0
    cache: Any = None
    # What turns a position into its place among the tokens of the last step.
    offset: int = 0


class PlainRunner:
    """A `ModelRunner` with one forward pass for each row, on the model's own cache."""

    # A recurrent layer may take its state for granted only when it is fed a single token.
    can_chunk = can_rewind = False

    def __init__(self, causal_lm: CausalLM, cache_tokens: int) -> None:
        self._causal_lm = causal_lm
        self.free_tokens = self._capacity = cache_tokens - 1
        can_skip = "logits_to_keep" in inspect.signature(causal_lm.model.forward).parameters
        self._last_logits_only = {"logits_to_keep": 1} if can_skip else {}

    def start(self, prefill: Prefill, spare: int) -> _PlainRow | None:
        if len(prefill.input) + spare > self.free_tokens:
            return None
        self.free_tokens -= len(prefill.input)
        return _PlainRow(len(prefill.input), [], prefill.input.images)

    def fork(self, row: _PlainRow) -> _PlainRow:
        """Its cache is copied by the next step, before which it can still be evicted."""
        self.free_tokens -= row.room
        return replace(row, ids=[*row.ids])

    def end(self, row: _PlainRow) -> None:
        self.free_tokens += row.room

    def advance(
        self,
        feeds: Sequence[tuple[_PlainRow, Sequence[int]]],
        routing: RoutingReplay | None,
        drawn: Tensor | None = None,
    ) -> Outputs:
        assert drawn is None
        return recorded(routing, lambda: self._logits(feeds))

    def _logits(self, feeds: Sequence[tuple[_PlainRow, Sequence[int]]]) -> Tensor:
        users_left = Counter(id(row.cache) for row, _ in feeds)
        logits, computed = [], 0
        for row, tokens in feeds:
            users_left[id(row.cache)] -= 1
            if row.fed == self._causal_lm.rope_switch:
                # Every position now gets the long frequencies, so the cache is made anew.
                row.cache, row.fed = None, 0
            cache = copy.deepcopy(row.cache) if users_left[id(row.cache)] else row.cache
            row.ids += tokens
            new = to_device(np.array([row.ids[row.fed :]]), self._causal_lm.device)
            with self._causal_lm.vision.showing([Run(row.fed, len(row.ids), row.images)]):
                output = self._causal_lm.model(
                    input_ids=new, cache=cache, use_cache=True, **self._last_logits_only
                )
            logits.append(output.logits[0, -1].to(torch.float32, copy=True))
            self.free_tokens -= len(row.ids) - row.room
            row.offset, computed = computed - row.fed, computed + new.numel()
            row.cache, row.fed, row.room = output.cache, len(row.ids), len(row.ids)
        return torch.stack(logits)

    def rewind(self, row: _PlainRow, count: int) -> None:
        raise NotImplementedError("a model's own cache cannot in general be cut to a prefix")

    def places(self, row: _PlainRow, start: int) -> Sequence[int]:
        return range(row.offset + start, row.offset + row.fed)

    def cache_prefix(self, row: _PlainRow, fed: ModelInput) -> None:
        """A model's own cache cannot in general be cut to a prefix, so nothing is cached."""

    def reset_prefix_cache(self) -> None:
        pass

    def clear(self) -> None:
        self.free_tokens = self._capacity
