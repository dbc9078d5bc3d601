"""Blocks of memory that another process on this host can read.

They are anonymous files, so the kernel frees them however their owner dies.
"""

import mmap
import os
import secrets
import sys
from pathlib import Path

from rollmesh.v1 import weights_pb2 as pb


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
        file.readinto(into)


def _name(nonce: str) -> str:
    return f"rollmesh-weights-{nonce}"
