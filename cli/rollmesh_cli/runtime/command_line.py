"""Takes keys out of this process's command line, which any user of the machine can list."""

import ctypes
import sys
from pathlib import Path

# Of /proc/self/stat, after the program's name: where the arguments begin and end in memory.
_ARGUMENTS = slice(45, 47)


def hide_secrets(secrets: set[str]) -> None:
    """Only on Linux. `sys.argv` is a copy, and keeps them."""
    if sys.platform != "linux" or not secrets:
        return
    start, end = map(
        int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[_ARGUMENTS]
    )
    words = ctypes.string_at(start, end - start)
    for secret in sorted((secret.encode() for secret in secrets), key=len, reverse=True):
        words = words.replace(secret, b"*" * len(secret))
    ctypes.memmove(start, words, end - start)
