"""The KV cache: a fixed number of slots of one token each, which sequences hold and share."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rollmesh.generation.images import ImageSpan
from rollmesh.generation.model_input import Run
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.prefix_tree import Ints
from rollmesh.models.recurrent import Mix, State
from rollmesh_rollout.engines.torch.transfers import to_device


@dataclass(eq=False, slots=True)
class PackedRow:
    """One sequence, as the slots of its tokens."""

    slots: "array[int]"
    # How many of them it need not feed to the model any more.
    fed: int
    # How many were computed by past passes. Those from here to `fed` come with another row.
    computed: int = 0
    # The prefix keys of its prompt. None if no later row may begin with its slots.
    prompt_keys: Ints | None = None
    # Rows of one group have the same slots, each for its first `stem` tokens.
    group: object = None
    stem: int = 0
    # Those of its prompt, and what they add to the rotary position of a token after them all.
    images: Sequence[ImageSpan] = ()
    shift: int = 0
    # In a hybrid model, that of its recurrent layers after the tokens that it has fed.
    state: State | None = None


class Batch(NamedTuple):
    """What one forward pass computes: `counts[i]` tokens of each row."""

    # Those with one token come first, from the longest down. A row with a draft is there once for
    # each of its tokens.
    rows: Sequence[PackedRow]
    counts: Sequence[int]
    # [4, tokens]: each one's id, position, slot and rotary position.
    inputs: Ints
    # Only if a token lies in or before an image: each row's tokens, which then decide that last.
    runs: Sequence[Run] = ()
    # The ids, in place of those in `inputs`, if they are still on the device.
    drawn: Tensor | None = None

    def placed(self, device: torch.device, inputs: Ints | None = None) -> Tensor:
        """Its `inputs` on the device, or an array that begins with them."""
        tensor = to_device(self.inputs if inputs is None else inputs, device)
        if self.drawn is not None:
            tensor[0, : len(self.drawn)] = self.drawn
        return tensor

    @property
    def decoding(self) -> int:
        """The number of rows with one token."""
        return self.counts.count(1)


class CacheAttention(Protocol):
    """Attention of a batch's tokens over their rows, whose keys and values are in the cache."""

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """From [tokens, heads, size], and one layer's cache, to the same."""


class KVCache:
    """For each layer, keys and values of shape [slots, heads, size], and who holds each slot.

    The tensors never move. Used slots are given out before fresh ones, so on a CPU, whose pages
    exist only once they are written, the memory follows the tokens in use.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.clear()

    def clear(self) -> None:
        """Forget all holders, and free the tensors."""
        self._layers: list[list[Tensor]] = []
        self._holders = np.zeros(self.size, np.int32)
        self._is_kept = np.zeros(self.size, np.bool_)
        self._freed: list[int] = []
        # Slot 0 takes what the padding of a batch writes.
        self.touched = 1
        # The slots that no row holds, whether or not the prefix cache keeps them.
        self.unheld = self.size - 1

    @property
    def empty(self) -> int:
        """How many slots `take` can give."""
        return len(self._freed) + self.size - self.touched

    def take(self, count: int) -> list[int]:
        """Empty slots, now held once."""
        assert count <= self.empty
        start = max(len(self._freed) - count, 0)
        slots = self._freed[start:]
        del self._freed[start:]
        fresh = range(self.touched, self.touched + count - len(slots))
        self.touched = fresh.stop
        slots += fresh
        self.hold(slots)
        return slots

    def hold(self, slots: Sequence[int]) -> None:
        places = np.array(slots, np.int64)
        self.unheld -= int((self._holders[places] == 0).sum())
        self._holders[places] += 1

    def release(self, slots: Sequence[int]) -> None:
        places = np.array(slots, np.int64)
        self._holders[places] -= 1
        unheld = places[self._holders[places] == 0]
        self.unheld += len(unheld)
        self._freed += unheld[~self._is_kept[unheld]].tolist()

    def set_kept(self, slots: Sequence[int], is_kept: bool) -> None:
        """Begin or cease to keep these slots' content while no row holds them."""
        places = np.array(slots, np.int64)
        self._is_kept[places] = is_kept
        if not is_kept:
            self._freed += places[self._holders[places] == 0].tolist()

    def forward(
        self, causal_lm: CausalLM, inputs: Tensor, attention: CacheAttention, mix: Mix | None = None
    ) -> Tensor:
        """The hidden states of a batch's `inputs`, whose keys and values go into their slots."""
        layers, slots = itertools.count(), inputs[2]

        def attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float,
            window: int | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            # On a CPU, small products are faster in float32.
            dtype = torch.float32 if value.is_cpu else value.dtype
            query, *new = (heads[0].transpose(0, 1).to(dtype) for heads in (query, key, value))
            keys, values = self.write(next(layers), slots, new)
            output = attention(query, keys, values, scale, window, sinks)
            return output.to(value.dtype).transpose(0, 1)[None]

        return causal_lm.forward(inputs[0], inputs[3], attend, mix)

    def write(self, layer: int, slots: Tensor, new: list[Tensor]) -> list[Tensor]:
        """Store keys and values, and return all of the layer's."""
        for stored, heads in zip(self.layer(layer, new), new, strict=True):
            stored.index_copy_(0, slots, heads)
        return self._layers[layer]

    def layer(self, index: int, like: list[Tensor]) -> list[Tensor]:
        """A layer's keys and values. The first time, `like` gives their slots' shape and dtype."""
        if index == len(self._layers):
            self._layers.append([heads.new_empty(self.size, *heads.shape[1:]) for heads in like])
        return self._layers[index]
