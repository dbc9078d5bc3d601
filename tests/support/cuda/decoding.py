"""A pytest plugin: the simulated device, with stand-ins for CUDA graphs and the Triton kernel.

A graph records the operations of its capture, on the memory that they had then, and replays them
without any Python. So a stale address, or a number that the host worked out once, shows here as it
would on a GPU. Streams, memory pools and the kernels' own code are not exercised.
"""

from contextlib import contextmanager

from tests.support.cuda import device

device.install()

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from rollmesh_rollout.engines.torch.cuda import probes  # noqa: E402
from rollmesh_rollout.engines.torch.kv_cache import KVCache  # noqa: E402


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        call = args, kwargs or {}, result
        if any(torch.is_tensor(x) and x.is_cpu and x.dim() for x in tree_leaves(call)):
            raise RuntimeError(f"{operation} would have a graph read the host's memory")
        self._calls.append((operation, *tree_map_only(torch.Tensor, torch.detach, call)))
        return result

    def replay(self):
        for operation, args, kwargs, captured in self._calls:
            result = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(captured), tree_leaves(result), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    before, device.state.sync_debug_mode = device.state.sync_debug_mode, "error"
    try:
        with graph:
            yield
    finally:
        device.state.sync_debug_mode = before


def attend(layout, query, keys, values, scale, window, sinks):
    """What the kernel computes, in static shapes, for rows of up to 600 tokens."""
    table = layout.table[:, :600].index_select(0, layout.lines)
    distances = layout.positions[:, None] - torch.arange(table.shape[1], device=table.device)
    is_seen = (distances >= 0) & (distances < (window or 2**30))
    slots = torch.where(is_seen, table, table[:, :1]).long()
    keys, values = (stored[slots].transpose(1, 2) for stored in (keys, values))
    scores = query.unflatten(1, (keys.shape[1], -1)) @ keys.mT * scale
    scores = scores.masked_fill(~is_seen[:, None, None], -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        column = sinks.view(keys.shape[1], -1, 1).expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    return (weights @ values).flatten(1, 2)


probes.load_kernel = lambda: attend
probes.load_layers = lambda _: KVCache.forward
vars(torch.cuda).update(
    CUDAGraph=Graph,
    graph=capture,
    graph_pool_handle=lambda: (0, 1),
    current_stream=device.Stream,
)
