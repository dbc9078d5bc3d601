"""The sending end of a torch.distributed broadcast to the ranks of one inference server."""

import os
import socket
import uuid
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rollmesh.limits import MIB
from rollmesh.models.loading import use_device
from rollmesh.models.state_dict import StateDictAdapter
from rollmesh.models.tensors import as_tensor
from rollmesh.v1 import weights_pb2 as pb
from rollmesh.weights.buckets import in_buckets
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import regions

# Always the same, so that a new worker can close the group that an earlier one left.
GROUP_NAME = "rollmesh"

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
# The engine needs room for one round beside its cache.
_MAX_ROUND_BYTES = 256 * MIB
_TIMEOUT = timedelta(seconds=120)


def plan_rounds(manifest: pb.Manifest, bucket_bytes: int) -> list[range]:
    """Split the tensors into rounds, each within a bucket unless it is one tensor."""
    sizes = (region.stop - region.start for _, region in regions(manifest))
    rounds = in_buckets(enumerate(sizes), min(bucket_bytes, _MAX_ROUND_BYTES))
    return [range(indices[0], indices[-1] + 1) for indices in rounds]


class Broadcaster:
    """Rank 0 of a process group of its own, apart from the default one. Its methods block."""

    def __init__(
        self, host: str, receivers: int, device: torch.device, adapter: StateDictAdapter
    ) -> None:
        self._host = host.strip("[]")
        self._size = 1 + receivers
        self._device = device
        self._adapter = adapter
        self._group: Any = None
        self._stream: Any = None
        # A store that made its own socket would listen on every interface.
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listener = socket.create_server((self._host, 0), family=family)
        self.invitation = pb.BroadcastInvitation(
            group=uuid.uuid4().hex,
            host=self._host,
            port=listener.getsockname()[1],
            backend="nccl" if device.type == "cuda" else "gloo",
        )
        self._store = dist.TCPStore(
            self._host,
            self.invitation.port,
            self._size,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def connect(self) -> None:
        """Return once every receiver has joined."""
        # The prefixes that SGLang and torch put before the receivers' keys.
        store: dist.Store = self._store
        for prefix in (GROUP_NAME, f"{GROUP_NAME}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        if self._device.type == "cuda":
            use_device(self._device)
            # Training's stream must not wait for a slow engine.
            self._stream = torch.cuda.Stream(self._device)
            self._group = _nccl_group(store, self._size)
            return
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=self._host)], _TIMEOUT
        self._group = gloo(store, 0, self._size, options)

    def send(self, manifest: pb.Manifest, buffer: WeightBuffer, indices: range) -> int:
        """Send one round, and return its size in bytes."""
        use_device(self._device)
        size = 0
        for info, region in list(regions(manifest))[indices.start : indices.stop]:
            with buffer.part(region) as data, self._stream or nullcontext():
                tensor = as_tensor(info, data).to(self._device)
                for stored in self._adapter.to_stored(info.name, tensor).values():
                    self._group.broadcast(stored, 0).wait()
                size += len(data)
        return size

    def close(self) -> None:
        """Abort an NCCL group, whose kernels would wait for ever. gloo's closes with the object."""
        if self._group is not None and self._device.type == "cuda":
            self._group.abort()


def _nccl_group(store: dist.Store, size: int) -> Any:
    """An NCCL group whose timeouts raise in `wait`. By default they abort the whole trainer."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _TIMEOUT
    before = os.environ.get(_BLOCKING_WAIT, "0")
    os.environ[_BLOCKING_WAIT] = "1"
    try:
        return nccl(store, 0, size, options)
    finally:
        os.environ[_BLOCKING_WAIT] = before
