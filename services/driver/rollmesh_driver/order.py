"""Which row a slot stands for."""

import numpy as np
from numpy.typing import NDArray


class RowOrder:
    """A pure function of (seed, slot). Each pass over the data uses each row once."""

    def __init__(self, row_count: int, seed: int, *, shuffle: bool) -> None:
        self._row_count = row_count
        self._seed = seed
        self._shuffle = shuffle
        self._pass = -1
        self._permutation: NDArray[np.int64] = np.empty(0, np.int64)

    def row_of(self, slot: int) -> int:
        data_pass, place = divmod(slot, self._row_count)
        if not self._shuffle:
            return place
        if data_pass != self._pass:
            # numpy promises that raw bits stay the same across releases, but not its shuffles.
            keys = np.random.PCG64([self._seed, data_pass]).random_raw(self._row_count)
            self._pass, self._permutation = data_pass, np.argsort(keys, kind="stable")
        return int(self._permutation[place])
