"""The supervisor's handle on one service process."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from rollmesh.limits import MIB
from rollmesh.utils.process import kill_trees
from rollmesh_cli.runtime.setup import has_gpus

_ANY_PORT = "127.0.0.1:0"
_KEEPER_S, _KEEPER_POLL_S = 5.0, 0.02
_LOG_TAIL_BYTES = 100_000
# A cluster's scheduler may have set it for us, and it would make the trainer one rank of many.
_OF_A_RANK = {"RANK"}
# The cores are for torch, whose share each service works out itself.
_SINGLE_THREADED = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# For tensors on a CPU. A process takes these only as it starts.
_MALLOC_TUNING = (
    # The caches of small pieces keep the holes between freed tensors from merging.
    "tcache_count=0",
    "mxfast=0",
    # Freed memory is used again, by any thread. A fresh page costs more than the work on it.
    "arena_max=1",
    f"mmap_threshold={32 * MIB}",
    f"trim_threshold={256 * MIB}",
)


@dataclass(frozen=True)
class Heritage:
    """What a launcher hands each of its services, none of it on the command line."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    clock_fd: int | None = None


class Child:
    """It can be started again. A service that others call by address then keeps its port."""

    def __init__(
        self, name: str, arguments: list[str], log: Path, heritage: Heritage, *, keeps_port: bool
    ) -> None:
        self.name = name
        self.log = log
        self.address = self.metrics_address = _ANY_PORT
        # What the service said as it stopped on purpose. Empty after a crash.
        self.exit_reason = ""
        self._arguments = arguments
        self._heritage = heritage
        self._keeps_port = keeps_port
        self._process: asyncio.subprocess.Process | None = None
        self._parent_link: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    @property
    def is_bound(self) -> bool:
        return self.address != _ANY_PORT

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @property
    def is_frozen(self) -> bool:
        """By SIGSTOP. A process that a debugger holds is in another state."""
        with suppress(psutil.Error):
            return self.is_alive and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def send(self, number: signal.Signals) -> None:
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def start(self) -> None:
        """Returns once the service has bound its port, or has died."""
        ours, theirs = socket.socketpair()
        listen = self.address if self._keeps_port else _ANY_PORT
        self.exit_reason = ""
        clock = [] if self._heritage.clock_fd is None else [self._heritage.clock_fd]
        with theirs, self.log.open("ab") as log:
            self._parent_link = await asyncio.open_connection(sock=ours)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "rollmesh_cli", "serve", *self._arguments),
                *("--listen", listen, "--supervisor-fd", str(theirs.fileno())),
                *(f"--clock-fd={descriptor}" for descriptor in clock),
                pass_fds=[theirs.fileno(), *clock],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment(),
                # Ctrl-C then reaches the supervisor alone, which stops the services in order.
                start_new_session=True,
            )
        await self._hear()

    async def wait(self) -> int:
        """The exit status, once the service and all that it started are gone."""
        assert self._process is not None and self._parent_link is not None
        status = await self._process.wait()
        self._kill_group()
        while await self._hear():
            pass
        self._parent_link[1].close()
        self._parent_link = None
        return status

    async def stop(self, patience_s: float) -> None:
        """Ask it to stop, and kill it if it has not in time."""
        if self._process is None or self._parent_link is None:
            return
        family: list[psutil.Process] = []
        try:
            if self.is_alive:
                with suppress(psutil.Error):
                    family = psutil.Process(self.pid).children(recursive=True)
                self.send(signal.SIGTERM)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._process.wait(), patience_s)
        finally:
            self._kill_group()
        await self.wait()
        # The keepers of users' code are outside its group, and end by themselves a moment later.
        with suppress(TimeoutError):
            async with asyncio.timeout(_KEEPER_S):
                while any(map(_is_running, family)):
                    await asyncio.sleep(_KEEPER_POLL_S)
        kill_trees(filter(_is_running, family))

    def last_message(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _LOG_TAIL_BYTES))
            *_, last = ["", *log.read().decode(errors="replace").strip().splitlines()]
        # A library that crashes writes no JSON.
        with suppress(ValueError, KeyError, TypeError):
            last = json.loads(last)["message"]
        return last[:1000]

    def _environment(self) -> dict[str, str]:
        environment = {name: os.environ[name] for name in os.environ.keys() - _OF_A_RANK}
        if self._arguments[0] in ("trainer", "rollout") and not has_gpus():
            tunables = ":".join(f"glibc.malloc.{each}" for each in _MALLOC_TUNING)
            environment.setdefault("GLIBC_TUNABLES", tunables)
        return environment | _SINGLE_THREADED | dict(self._heritage.variables)

    async def _hear(self) -> bool:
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
