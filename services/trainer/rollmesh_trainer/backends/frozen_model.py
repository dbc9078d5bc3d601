"""Frozen models that the policy is pulled towards: the reference, and a local teacher."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from rollmesh.models.lm_head import Head
from rollmesh.models.prefix_tree import PrefixTree

Role = Literal["policy", "reference", "teacher"]


@dataclass(frozen=True)
class View:
    """What an anchor makes of one micro-batch. `features` has a row for each node of its tree."""

    features: Tensor
    head: Head


class Anchor(Protocol):
    """One rank's part of a frozen model, laid out as the policy is."""

    # Whether a micro-batch may have several rows.
    packs: bool

    def views(self, trees: Sequence[PrefixTree]) -> Iterator[View]:
        """All ranks call it together. Those that compute the loss then take one for each tree."""
