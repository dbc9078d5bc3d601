"""What a model is given to continue."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class ModelInput:
    """A prompt, as an engine takes it."""

    token_ids: Sequence[int]

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def prefix_keys(self) -> Sequence[int]:
        """An int64 for each token. Two inputs may share KV cache only as far as these agree.

        Prefix caches and prefix trees match on these, never on `token_ids`: whatever else changes
        what the model sees at a position must change the key there.
        """
        return self.token_ids

    def extended(self, token_ids: Sequence[int]) -> Self:
        """This input, followed by tokens that were sampled."""
        return replace(self, token_ids=[*self.token_ids, *token_ids])
