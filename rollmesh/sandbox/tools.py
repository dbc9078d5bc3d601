"""Python and shell tools for an agent, which share one sandbox and keep their state."""

from __future__ import annotations

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.resources import files

from rollmesh.sandbox import tree
from rollmesh.sandbox.bubblewrap import Limits, SandboxUnavailable
from rollmesh.sandbox.process import Confined, require_sandbox

_INTERRUPT_S = 1.0


class Sandbox:
    """A sandbox that lasts, with the tools `python` and `shell`. It starts at their first call.

    Args:
        timeout_s: The seconds that one call may compute or sleep.
        memory_mb: The MiB of memory for all its processes together.
        processes: The most processes and threads at once.
        max_characters: The most of a call's output that the model sees. The middle is left out.
    """

    def __init__(
        self,
        *,
        timeout_s: float = Limits.timeout_s,
        memory_mb: int = Limits.memory_mb,
        processes: int = Limits.processes,
        max_characters: int = 4000,
    ) -> None:
        require_sandbox()
        self._limits = Limits(timeout_s, memory_mb, processes)
        self._max_characters = max_characters
        self._lock = threading.RLock()
        self._running: tuple[Confined, socket.socket] | None = None

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def python(self, code: str) -> str:
        """Run Python code, and return its output. Variables are kept between calls.

        Args:
            code: The code.
        """
        return self._call("python", code)

    def shell(self, command: str) -> str:
        """Run a bash command, and return its output. Files and the directory are kept.

        Args:
            command: The command.
        """
        return self._call("shell", command)

    def close(self) -> None:
        """End it, with all that it started. A later call gets a new one."""
        with self._lock:
            for part in self._running or ():
                part.close()
            self._running = None

    def _call(self, kind: str, text: str) -> str:
        with self._lock:
            program, requests = self._running = self._running or self._start()
            if self._owner != os.getpid():
                raise SandboxUnavailable(
                    "this Sandbox was started before the episode's process, so all episodes would "
                    "share it; make its first call inside the agent's function"
                )
            tree.signal_all(program.pids, signal.SIGCONT)
            requests.settimeout(self._limits.timeout_s)
            # If it has died or reads nothing, the wait below finds that out.
            with suppress(ConnectionError, TimeoutError):
                requests.sendall(f"{json.dumps([kind, text])}\n".encode())
            limit = program.watch(lambda: program.stderr, self._limits.timeout_s)
            program.read(0)
            output = program.stdout.decode(errors="replace")
            if limit:
                _interrupt(program)
            notes = [f"Error: the call reached its {limit} limit"] if limit else []
            if program.is_running and program.stderr and limit != "memory":
                # Nothing enforces the limits between calls, so nothing may run then.
                tree.signal_all(program.pids, signal.SIGSTOP)
                program.read(0)
                program.stdout.clear()
                program.stderr.clear()
            else:
                self.close()
                notes.append("Error: the sandbox ended, so its variables and files are gone")
            return "\n".join([*notes, self._shortened(output.rstrip())]).rstrip() or "[no output]"

    def _start(self) -> tuple[Confined, socket.socket]:
        # The kernel ends a sandbox with the thread that started it, and a framework may call each
        # tool in a passing thread. This one lasts until it is replaced or dropped.
        self._starter, self._owner = ThreadPoolExecutor(1), os.getpid()
        ours, theirs = socket.socketpair()
        with theirs:
            source = files(__package__).joinpath("repl.py").read_text()
            return self._starter.submit(
                Confined, source, self._limits, theirs.fileno()
            ).result(), ours

    def _shortened(self, text: str) -> str:
        if (extra := len(text) - self._max_characters) <= 0:
            return text
        half = self._max_characters // 2
        return f"{text[:half]}\n[{extra} characters are left out]\n{text[half + extra :]}"


def _interrupt(program: Confined) -> None:
    """End the running call, which keeps the variables and the files."""

    def is_over() -> bool:
        # On a busy host, a flood can reach the output limit again before the signal is handled.
        program.stdout.clear()
        return bool(program.stderr)

    tree.signal_all(program.pids[:1], signal.SIGINT)
    program.watch(is_over, _INTERRUPT_S)
