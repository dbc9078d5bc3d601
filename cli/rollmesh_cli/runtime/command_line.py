"""Rewrites this process's command line, which any user of the machine can list. Linux only."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

# Of /proc/self/stat, after the program's name: where the arguments begin and end in memory.
_ARGUMENTS = slice(45, 47)


def hide_secrets(secrets: set[str]) -> None:
    """Overwrite them with stars. `sys.argv` is a copy, and keeps them."""
    if sys.platform != "linux" or not secrets:
        return
    start, size = _place_in_memory()
    words = ctypes.string_at(start, size)
    for secret in sorted((secret.encode() for secret in secrets), key=len, reverse=True):
        words = words.replace(secret, b"*" * len(secret))
    ctypes.memmove(start, words, size)


def set_command_line(words: Sequence[str]) -> None:
    """Show these words, as far as they fit in the room of those that the process started with."""
    start, size = _place_in_memory()
    ctypes.memmove(start, b"\0".join(map(os.fsencode, words))[: size - 1].ljust(size, b"\0"), size)


def _place_in_memory() -> tuple[int, int]:
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = map(int, fields[_ARGUMENTS])
    return start, end - start
