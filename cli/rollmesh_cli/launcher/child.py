"""The supervisor's handle on one service process."""

import asyncio
import json
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rollmesh.memory.errors import OUT_OF_MEMORY
from rollmesh.utils.process import kill_trees
from rollmesh_cli.launcher.spawner import Process, Spawner

LOOPBACK = "127.0.0.1"
_KEEPER_S, _KEEPER_POLL_S = 5.0, 0.02
_LOG_TAIL_BYTES = 100_000


class Child:
    """A service that can be started again. If others call it by address, it keeps its port."""

    def __init__(
        self, name: str, flags: list[str], log: Path, spawner: Spawner, host: str = LOOPBACK
    ) -> None:
        self.name = name
        self.flags = flags
        self.log = log
        # For this service alone, from its next start on.
        self.variables: dict[str, str] = {}
        # The cluster's name of its node, unless that is the launcher's.
        self.node = ""
        # Whether it cannot start again, since a node that it needs is gone.
        self.is_lost = False
        self.address = self.metrics_address = self._any_port = f"{host}:0"
        # What the service said as it stopped on purpose. Empty after a crash.
        self.exit_reason = ""
        self._service = name.partition("-")[0]
        self._spawner = spawner
        self._process: Process | None = None
        self._log_start = 0
        self._parent_link: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    @property
    def is_bound(self) -> bool:
        return self.address != self._any_port

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @property
    def is_frozen(self) -> bool:
        """Whether SIGSTOP holds it. A process that a debugger holds is in another state."""
        with suppress(psutil.Error):
            return self.is_alive and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def send(self, number: signal.Signals) -> None:
        """Send a signal, if the service is alive."""
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def start(self) -> None:
        """Start the service, and return once it has bound its port, or has died."""
        await self.spawn()
        await self.read_report()

    async def spawn(self) -> None:
        """Start the service, and return at once."""
        keeps_port = self._service not in ("rollout", "driver")
        flags = [*self.flags, "--listen", self.address if keeps_port else self._any_port]
        if self._process is None and self._service == "trainer":
            flags.append("--inputs-checked")
        self.exit_reason = ""
        ours, theirs = socket.socketpair()
        with theirs, self.log.open("ab") as log:
            self._log_start = log.tell()
            link = await asyncio.open_connection(sock=ours)
            try:
                self._process = await self._spawner.spawn(
                    self._service, flags, self.variables, theirs.fileno(), log.fileno()
                )
            except BaseException:
                link[1].close()
                raise
        self._parent_link = link

    async def wait(self) -> int:
        """Wait until the service and all that it started are gone, and return its exit status."""
        assert self._process is not None
        status = await self._process.wait()
        if self._parent_link is None:
            return status
        self._kill_group()
        while await self.read_report():
            pass
        self._parent_link[1].close()
        self._parent_link = None
        if status and self._service == "trainer" and not self.exit_reason:
            # Only rank 0 has the link, but all ranks have the log.
            self.exit_reason = next((m for m in self._last_messages() if OUT_OF_MEMORY in m), "")
        return status

    async def stop(self, timeout_s: float) -> None:
        """Ask it to stop, and kill it if it has not in time."""
        if self._process is None or self._parent_link is None:
            return
        descendants: list[psutil.Process] = []
        try:
            if self.is_alive:
                with suppress(psutil.Error):
                    descendants = psutil.Process(self.pid).children(recursive=True)
                self.send(signal.SIGTERM)
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout_s):
                        await self._process.wait()
        finally:
            self._kill_group()
        await self.wait()
        # The keepers of users' code are outside its group, and end by themselves a moment later.
        with suppress(TimeoutError):
            async with asyncio.timeout(_KEEPER_S):
                while any(map(_is_running, descendants)):
                    await asyncio.sleep(_KEEPER_POLL_S)
        kill_trees(filter(_is_running, descendants))

    def last_message(self) -> str:
        """The last line of the service's log."""
        return next(self._last_messages(), "")[:1000]

    def _last_messages(self) -> Iterator[str]:
        """The end of what it has logged since its latest start, backwards."""
        lines = []
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - _LOG_TAIL_BYTES))
            lines = log.read().decode(errors="replace").strip().splitlines()
        for line in reversed(lines):
            message = line
            # A library that crashes writes no JSON.
            with suppress(ValueError, KeyError, TypeError):
                message = str(json.loads(line)["message"])
            yield message

    async def read_report(self) -> bool:
        """Take in the service's next report. False once the link has closed."""
        assert self._parent_link is not None
        line = await self._parent_link[0].readline()
        facts = json.loads(line) if line.endswith(b"\n") else {}
        self.address = facts.get("address", self.address)
        self.metrics_address = facts.get("metrics_address", self.metrics_address)
        self.exit_reason = facts.get("error", self.exit_reason)
        return bool(line)

    def _kill_group(self) -> None:
        # macOS refuses the signal when only zombies are left.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _is_running(process: psutil.Process) -> bool:
    """An orphan stays a zombie where no init process collects it, as in some containers."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
