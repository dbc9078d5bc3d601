"""Splits an update's rows into micro-batches, and deals them out to the data ranks."""

from collections.abc import Sequence

import numpy as np

from rollmesh.policy.tree import Ints, PrefixTree, split_into_trees
from rollmesh_trainer.rows import Row


class MicroBatch:
    """Rows share the nodes of their common prefix, and nothing is padded.

    One without rows is a filler. It computes a single token for no loss, so that its rank makes
    the same collective calls as the others.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self.is_filler = not rows
        self.rows = rows or [_filler()]
        self.tree = PrefixTree.of([row.inputs for row in self.rows])

    @property
    def predictors(self) -> Ints:
        """For each sampled token, the node whose output predicts it."""
        pairs = zip(self.rows, self.tree.paths, strict=True)
        return np.concatenate([path[row.predictors] for row, path in pairs])


def deal(rows: Sequence[Row], max_nodes: int, data_ranks: int) -> list[list[list[Row]]]:
    """For each data rank, the same number of micro-batches, of about the same work."""
    inputs = [row.inputs for row in rows]
    if data_ranks > 1 and rows:
        # Or a small update would all go to one rank.
        fair_share = len(PrefixTree.of(inputs)) // data_ranks + max(map(len, inputs))
        max_nodes = min(max_nodes, fair_share)
    batches = [[rows[index] for index in tree] for tree in split_into_trees(inputs, max_nodes)]
    if data_ranks == 1:
        return [batches]
    # Ranks take each turn together, so micro-batches of one size should share a turn.
    batches.sort(key=lambda batch: -len(PrefixTree.of([row.inputs for row in batch])))
    batches += [[]] * (-len(batches) % data_ranks)
    return [batches[rank::data_ranks] for rank in range(data_ranks)]


def _filler() -> Row:
    token = np.zeros(1, np.int64)
    return Row(token, token, token, np.zeros(1, np.float32), None, None, temperature=1.0)
