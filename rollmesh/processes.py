"""Ties a process to its parent. Only Linux can."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    """The kernel does it, so it works on a process that is stuck or frozen too."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def live_under(parent: int) -> None:
    """Users' code, stuck in a loop, never sees its pipe close, so the kernel has to end it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()
    adopt_orphans()
    if os.getppid() != parent:
        sys.exit("the parent process has gone")


def adopt_orphans() -> None:
    """What is left running then stays below this process, where it can be found and killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
