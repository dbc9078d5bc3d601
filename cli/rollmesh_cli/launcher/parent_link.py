"""A service's end of the socket to its supervisor.

The service reports its address and its exit reason there. When the socket closes, the supervisor is
dead, however it died, and the service ends with everything that it started.
"""

import json
import os
import signal
import socket
import threading
from contextlib import suppress

import psutil

from rollmesh.utils.process import kill_trees, wake_when_parent_dies


class ParentLink:
    """Reports to the supervisor, and ends this process when the supervisor is gone."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        # A frozen service would never notice, and would keep its locks.
        wake_when_parent_dies()
        threading.Thread(target=self._die_with_supervisor, daemon=True).start()

    def report(self, **facts: str) -> None:
        """Send the supervisor one JSON line."""
        self._socket.sendall(json.dumps(facts).encode() + b"\n")

    def _die_with_supervisor(self) -> None:
        with suppress(ConnectionError):
            self._socket.recv(1)
        # A reward's programs may have left the group.
        kill_trees(psutil.Process().children())
        # The supervisor made this process the leader of a group of its own.
        os.killpg(os.getpid(), signal.SIGKILL)
