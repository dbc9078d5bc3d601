"""Multi-step decoding: several decode steps in a row, for which the host waits only once.

Each step is fed, on the device, the token that a row's first sample drew in the step before. The
scheduler then takes back the steps after a row's last token, or after its samples have parted.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollmesh.generation.sampling_mask import Ids
from rollmesh_rollout.engines.torch.sampler import (
    Draws,
    RowToSample,
    read_draws,
    require_finite,
    sample_alike,
)
from rollmesh_rollout.engines.torch.transfers import to_device, to_host


class MultiStep:
    """The draws of several steps, for rows that sample alike.

    `uniforms` is [steps, rows, samples], where a row with fewer samples repeats its first.
    `advance` gives the logits after one more token of each row.
    """

    def __init__(
        self,
        logits: Tensor,
        rows: Sequence[RowToSample],
        uniforms: NDArray[np.float64],
        advance: Callable[[Tensor], Tensor],
    ) -> None:
        self._rows = rows
        first, *later = to_device(uniforms, logits.device)
        steps = [sample_alike(logits, rows[0], first)]
        for each in later:
            steps.append(sample_alike(advance(steps[-1][0][:, 0]), rows[0], each))
        self._arrays = to_host([torch.stack(tensors) for tensors in zip(*steps, strict=True)])

    def fed(self) -> Iterator[list[int]]:
        """For each row, the tokens that were fed and that all of its samples drew."""
        tokens = self._arrays[0][:-1]
        counts = (tokens == tokens[:, :, :1]).all(2).cumprod(0).sum(0).tolist()
        return (ids[:count] for ids, count in zip(tokens[:, :, 0].T.tolist(), counts, strict=True))

    def records(self, row: int, count: int) -> tuple[list[float], list[Ids]]:
        """The log-probabilities and the supports of a row's first tokens."""
        _, logprobs, *recorded = (array[:count, row] for array in self._arrays)
        require_finite(logprobs)
        pairs = zip(recorded[0].copy(), recorded[1].tolist(), strict=True) if recorded else ()
        return logprobs[:, 0].tolist(), [ids[:size] for ids, size in pairs]

    def draws(self, steps: Sequence[int]) -> list[Draws]:
        """What each row drew in one step."""
        return read_draws(self._rows, (array[steps, range(len(steps))] for array in self._arrays))
