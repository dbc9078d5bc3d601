"""Decode steps as CUDA graphs, which spare the host a launch for each of their kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rollmesh_rollout.engines.torch.model_runner import Outputs

Step = Callable[[Tensor], Outputs]

_FEWEST_ROWS = 8


class DecodeGraphs:
    """A graph for each power of two of rows, captured at its first use.

    A graph holds addresses. The weights are loaded in place, and whoever moves anything else that
    a step reads must call `clear`.
    """

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.sizes = [_FEWEST_ROWS]
        while self.sizes[-1] < max_rows:
            self.sizes.append(2 * self.sizes[-1])
        self._stream = torch.cuda.Stream(device)
        self.clear()

    def clear(self) -> None:
        """Free the graphs and their memory."""
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor, Outputs]] = {}
        self._pool: Any = None

    def run(self, step: Step, inputs: Tensor, *, records: bool) -> Outputs:
        """`step` on the columns of `inputs`, padded with zeros. The next call spoils the result."""
        rows = inputs.shape[1]
        size = next(size for size in self.sizes if size >= rows)
        given = pad(inputs, (0, size - rows))
        if (size, records) not in self._graphs:
            self._graphs[size, records] = self._capture(step, given)
        graph, captured, (hidden, experts) = self._graphs[size, records]
        captured.copy_(given)
        graph.replay()
        return hidden[:rows], None if experts is None else experts[:rows]

    def _capture(self, step: Step, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Outputs]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # Only one graph runs at a time, so they share their memory.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            # Kernels are compiled and workspaces made by a plain run. It writes what a replay does.
            step(inputs)
            # Another thread may be receiving weights.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                outputs = step(inputs)
        current.wait_stream(self._stream)
        return graph, inputs, outputs
