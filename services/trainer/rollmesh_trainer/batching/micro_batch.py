"""Splits an update's rows into micro-batches, and deals them out to the data ranks."""

from collections.abc import Sequence

import numpy as np

from rollmesh.generation.routed_experts import Experts
from rollmesh.models.prefix_tree import Ints, PrefixTree, split_into_trees
from rollmesh_trainer.batching.sequence import TrainSequence


class MicroBatch:
    """Rows share the nodes of their common prefix, and nothing is padded.

    One without rows is a filler. It computes a single token for no loss, so that its rank makes
    the same collective calls as the others.
    """

    def __init__(self, rows: Sequence[TrainSequence]) -> None:
        self.is_filler = not rows
        self.rows = rows or [_filler()]
        self.tree = PrefixTree.of([row.inputs for row in self.rows], [r.keys for r in self.rows])

    @property
    def logit_positions(self) -> Ints:
        """For each sampled token, the node whose output predicts it."""
        pairs = zip(self.rows, self.tree.paths, strict=True)
        return np.concatenate([path[row.logit_positions] for row, path in pairs])

    @property
    def experts(self) -> Experts | None:
        """The recorded experts of each node. None without routing replay, and in a filler."""
        if (first := self.rows[0].experts) is None:
            return None
        by_node = np.empty((len(self.tree), *first.shape[1:]), first.dtype)
        for row, path in zip(self.rows, self.tree.paths, strict=True):
            assert row.experts is not None
            by_node[path] = row.experts
        return by_node


def balance_across_dp(
    rows: Sequence[TrainSequence], max_nodes: int, data_ranks: int
) -> list[list[list[TrainSequence]]]:
    """For each data rank, the same number of micro-batches, of about the same work."""
    keys = [row.keys for row in rows]
    if data_ranks > 1 and rows:
        # Or a small update would all go to one rank.
        fair_share = len(PrefixTree.of(keys)) // data_ranks + max(map(len, keys))
        max_nodes = min(max_nodes, fair_share)
    batches = [[rows[index] for index in tree] for tree in split_into_trees(keys, max_nodes)]
    if data_ranks == 1:
        return [batches]
    # Ranks take each turn together, so micro-batches of one size should share a turn.
    batches.sort(key=lambda batch: -len(PrefixTree.of([row.keys for row in batch])))
    batches += [[]] * (-len(batches) % data_ranks)
    return [batches[rank::data_ranks] for rank in range(data_ranks)]


def _filler() -> TrainSequence:
    token = np.zeros(1, np.int64)
    return TrainSequence(token, token, token, np.zeros(1, np.float32), None, None, temperature=1.0)
