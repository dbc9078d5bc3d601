"""A service's end of the socket to its supervisor.

The service reports its address and its last words there. When the socket closes, the supervisor is
dead, however it died, and the service ends with everything that it started.
"""

import ctypes
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1


class ParentLink:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        if sys.platform == "linux":
            # A frozen service would never notice, and would keep its locks. This wakes it.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
        threading.Thread(target=self._die_with_supervisor, daemon=True).start()

    def report(self, **facts: str) -> None:
        self._socket.sendall(json.dumps(facts).encode() + b"\n")

    def _die_with_supervisor(self) -> None:
        with suppress(ConnectionError):
            self._socket.recv(1)
        # A reward's programs may have left the group.
        for descendant in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
        # The supervisor made this process the leader of a group of its own.
        os.killpg(os.getpid(), signal.SIGKILL)
