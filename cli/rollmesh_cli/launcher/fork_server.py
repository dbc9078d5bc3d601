"""A process that imports torch, transformers and the services once, and forks services on request.

It starts no thread and opens no channel, so it is safe to fork. The launcher adopts each fork, so
a service neither knows of this process nor needs it to stay alive. Linux only.
"""

import asyncio
import atexit
import gc
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from rollmesh.utils.aio import to_daemon_thread
from rollmesh.utils.process import adopt_orphans, die_with_parent
from rollmesh_cli.launcher.job_control import Clock
from rollmesh_cli.runtime.command_line import set_command_line
from rollmesh_cli.runtime.setup import hide_progress_bars

_MESSAGE_BYTES = 65_536
# A process can only overwrite the command line that it has, and a service's is longer.
_COMMAND_LINE_ROOM = " " * 512


class ForkedProcess:
    """A forked service, with what the supervisor uses of `asyncio.subprocess.Process`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status = asyncio.create_task(
            to_daemon_thread(lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        )

    @property
    def returncode(self) -> int | None:
        return self._status.result() if self._status.done() else None

    async def wait(self) -> int:
        return await asyncio.shield(self._status)


class ForkServer:
    """The launcher's handle on that process, which starts at once."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, _COMMAND_LINE_ROOM],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # If an import fails, each service starts afresh, and its own log says why.
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )
        self._ready: asyncio.Task[bytes] | None = None

    def configure(
        self, presets: Mapping[str, str], secrets: Collection[str], clock_fd: int
    ) -> None:
        """Let it import torch. `presets` are the variables that a service would set before that."""
        settings = json.dumps({"presets": presets, "secrets": list(secrets)}).encode()
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [settings], [clock_fd])

    async def fork(
        self, arguments: Sequence[str], variables: Mapping[str, str], link_fd: int, log_fd: int
    ) -> ForkedProcess | None:
        """Start `rollmesh ARGUMENTS` once the imports are done. None if the server has ended."""
        request = json.dumps({"arguments": arguments, "variables": variables}).encode()
        self._ready = self._ready or asyncio.create_task(to_daemon_thread(self._receive))
        try:
            is_ready = False
            while not is_ready:
                is_ready = bool((await asyncio.wait([self._ready], timeout=1))[0])
                # The supervisor does not watch the server, so nothing else would wake a frozen one.
                self._process.send_signal(signal.SIGCONT)
            self._ready.result()
            # The rest blocks for some milliseconds, so that no cancellation can lose a process.
            adopt_orphans()
            socket.send_fds(self._socket, [request], [link_fd, log_fd])
            pid = self._receive()
        except ConnectionError:
            return None
        finally:
            adopt_orphans(False)
        return ForkedProcess(int(pid)) if pid else None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()

    def _receive(self) -> bytes:
        return self._socket.recv(_MESSAGE_BYTES)


def _serve() -> None:
    """The server's main program. It ends in `rollmesh`'s own, in each fork."""
    die_with_parent()
    statuses: list[int] = []
    # Hooks run in reverse order, so this one follows those of the libraries imported below.
    atexit.register(_skip_teardown, statuses)
    set_command_line(sys.orig_argv[:-1])
    with socket.socket(fileno=os.dup(0)) as launcher:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        clock_fd = _import_services(launcher)
        if psutil.Process().num_threads() > 1:
            sys.exit("an import has started a thread, which a fork would lack")
        launcher.send(b"ready")
        request, (link_fd, log_fd) = _fork_on_request(launcher)
    for output in (1, 2):
        os.dup2(log_fd, output)
    os.close(log_fd)
    os.environ.update(request["variables"])
    sys.argv[1:] = [*request["arguments"], f"--supervisor-fd={link_fd}", f"--clock-fd={clock_fd}"]
    set_command_line([sys.executable, "-P", "-m", "rollmesh_cli", *sys.argv[1:]])
    from rollmesh_cli.main import main

    try:
        main()
    except SystemExit as ending:
        statuses += [ending.code] if isinstance(ending.code, int) else []
        raise


def _skip_teardown(statuses: list[int]) -> None:
    """End a service that has an exit status. Freeing its modules would copy each shared page."""
    if statuses:
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


def _import_services(launcher: socket.socket) -> int:
    """Import all that the services need, and return the descriptor of the mesh's clock."""
    gc.disable()
    hide_progress_bars()
    # These need no setting, and take as long as the launcher does to read the config.
    import rollmesh_cli.commands.serve  # noqa: F401
    from rollmesh.plugins.environment import hide_from_proc

    settings, (clock_fd,) = _next_message(launcher)
    hide_from_proc(settings["secrets"])
    Clock(clock_fd).install()
    presets = settings["presets"]
    before = {name: os.environ[name] for name in presets.keys() & os.environ.keys()}
    os.environ.update(presets)
    from rollmesh_cli.runtime import preload  # noqa: F401

    # A collection in a fork would write to every object, and so copy its page.
    gc.freeze()
    gc.enable()
    # A service works its share of the cores out from the launcher's values.
    for name in presets:
        del os.environ[name]
    os.environ.update(before)
    return clock_fd


def _next_message(launcher: socket.socket) -> tuple[dict[str, Any], list[int]]:
    message, descriptors, _, _ = socket.recv_fds(launcher, _MESSAGE_BYTES, 2)
    if not message:
        sys.exit()
    return json.loads(message), descriptors


def _fork_on_request(launcher: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Fork for each request. Returns only in a fork, with its request and its descriptors."""
    while True:
        request, descriptors = _next_message(launcher)
        if not (pid := _fork_orphan()):
            return request, descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        launcher.send(b"%d" % pid)


def _fork_orphan() -> int:
    """Like `os.fork`, but the new process has a session of its own, and has lost its parent."""
    reading, writing = os.pipe()
    with open(reading, "rb") as incoming, open(writing, "wb") as outgoing:
        if parent := os.fork():
            outgoing.close()
            os.waitpid(parent, 0)
            return int(incoming.read())
        if os.fork():
            os._exit(0)
        os.setsid()
        outgoing.write(b"%d" % os.getpid())
    return 0


if __name__ == "__main__":
    _serve()
