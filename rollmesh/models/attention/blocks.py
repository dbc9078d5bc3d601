"""Splits attention over a prefix tree into blocks of queries, each with only the keys it needs.

In depth-first order, those are the block's own keys and those of its first node's ancestors.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from rollmesh.models.prefix_tree import Ints, PrefixTree


def query_blocks(
    tree: PrefixTree, query_nodes: Ints, size: int, window: int | None
) -> Iterator[tuple[Ints, Ints]]:
    """The nodes of each block's queries, and of the keys that any of them may see."""
    for start in range(0, len(query_nodes), size):
        queries = query_nodes[start : start + size]
        keys = np.flatnonzero(tree.ends[: queries[-1] + 1] > queries[0])
        if window is not None:
            keys = keys[tree.positions[queries].min() - tree.positions[keys] < window]
        yield queries, keys


def block_mask(
    ends: Tensor, positions: Tensor, queries: Tensor, keys: Tensor, window: int | None
) -> Tensor:
    """[queries, keys]: whether the key is the query or an ancestor of it, within the window."""
    visible = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
    if window is not None:
        visible &= positions[queries, None] - window < positions[keys]
    return visible
