"""Blocks of memory that another process on this host can read.

They are anonymous files, so the kernel frees them however their owner dies.
"""

import mmap
import os
import secrets
import sys
from pathlib import Path

import numpy as np

from rollmesh.limits import MIB
from rollmesh.v1 import weights_pb2 as pb

_WINDOW_BYTES = 32 * MIB


class SharedBlock:
    def __init__(self, size: int) -> None:
        self.handle: pb.SharedMemory | None = None
        descriptor = -1
        if sys.platform == "linux":
            nonce = secrets.token_hex(16)
            descriptor = os.memfd_create(_name(nonce))
            os.ftruncate(descriptor, size)
            self.handle = pb.SharedMemory(pid=os.getpid(), fd=descriptor, nonce=nonce)
        self.data = memoryview(mmap.mmap(descriptor, size))


def read_block(handle: pb.SharedMemory, into: memoryview) -> None:
    """Raises OSError when the block is on another host, in another container or gone."""
    path = Path(f"/proc/{handle.pid}/fd/{handle.fd}")
    # The handle came over the network, so it may name nothing but one of these blocks.
    if os.readlink(path) != f"/memfd:{_name(handle.nonce)} (deleted)":
        raise FileNotFoundError(f"{path} is not the block that was offered")
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size != len(into):
            raise OSError(f"{path} is not the size of its manifest")
        # Mapping is several times faster than read(). A window at a time keeps this process small.
        for start in range(0, len(into), _WINDOW_BYTES):
            target = np.frombuffer(into[start : start + _WINDOW_BYTES], np.uint8)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            with mmap.mmap(
                file.fileno(), len(target), flags, mmap.PROT_READ, offset=start
            ) as window:
                target[:] = np.frombuffer(window, np.uint8)


def _name(nonce: str) -> str:
    return f"rollmesh-weights-{nonce}"
