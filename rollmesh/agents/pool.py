"""Runs each episode of an agent in a process of its own, which can be killed."""

import asyncio
import json
import os
import signal
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

from rollmesh.agents.task import AgentTask
from rollmesh.errors import InputError, Internal, InvalidArgument
from rollmesh.generation.agent import Agent
from rollmesh.limits import MAX_REQUEST_BYTES
from rollmesh.rewards.results import CallFailed, Score
from rollmesh.rewards.runner import kill_tree, start_process
from rollmesh.tasks import all_of

_IMPORT_TIMEOUT_S = 300
_FORK_TIMEOUT_S = 120
_MAX_ERROR_CHARACTERS = 1000
_LOOPBACK = "127.0.0.1"


class _Pipe:
    """One JSON line at a time."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=connection, limit=MAX_REQUEST_BYTES))

    def send(self, message: dict[str, Any]) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = json.loads(await self._reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            raise CallFailed("its process exited or crashed") from None
        if "error" in reply:
            cause = reply["error"][:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
            raise CallFailed(cause, traceback=reply.get("traceback"))
        return reply

    def close(self) -> None:
        self._writer.close()


class EpisodeProcess:
    def __init__(self, pipe: _Pipe, pid: int) -> None:
        self._pipe = pipe
        self._pid = pid
        self._may_have_children = True

    async def run(self, task: AgentTask) -> Score:
        """Raises `CallFailed` if the agent raises or its process dies."""
        self._pipe.send(vars(task))
        reply = await self._pipe.receive()
        self._may_have_children = reply["has_children"]
        return Score(**reply["score"])

    def kill(self) -> None:
        # A search for descendants that have left the group is too slow for every episode.
        if self._may_have_children:
            kill_tree(self._pid)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)


class _WarmParent:
    def __init__(self, function: str, base_dir: Path, *, warm_up: bool) -> None:
        self._job = {"function": function, "warm_up": warm_up}
        self._base_dir = base_dir
        # A parent that replaces a dead one reads the files as the first did.
        self._sources: dict[str, str] = {}
        self._running: tuple[asyncio.subprocess.Process, socket.socket] | None = None
        self._turn = asyncio.Lock()

    async def start(self) -> socket.socket:
        if self._running and self._running[0].returncode is None:
            return self._running[1]
        await self.stop()
        ours, theirs = socket.socketpair()
        with theirs:
            child = await start_process(
                "rollmesh.agents.process", theirs, self._base_dir, _direct()
            )
        self._running = child, ours
        try:
            pipe = await _Pipe.over(ours.dup())
            try:
                pipe.send(self._job | {"sources": self._sources})
                async with asyncio.timeout(_IMPORT_TIMEOUT_S):
                    self._sources |= (await pipe.receive())["sources"]
            finally:
                pipe.close()
        except BaseException:
            await self.stop()
            raise
        return ours

    async def fork(self) -> tuple[_Pipe, int]:
        async with self._turn:
            control = await self.start()
            ours, theirs = socket.socketpair()
            with theirs:
                pipe = await _Pipe.over(ours)
                try:
                    socket.send_fds(control, [b"."], [theirs.fileno()])
                    theirs.close()
                    async with asyncio.timeout(_FORK_TIMEOUT_S):
                        return pipe, (await pipe.receive())["pid"]
                except BaseException:
                    # A child that comes after all finds its pipe closed, and exits.
                    pipe.close()
                    raise

    async def stop(self) -> None:
        if self._running:
            (child, control), self._running = self._running, None
            control.close()
            if child.returncode is None:
                kill_tree(child.pid)
            await child.wait()


class AgentPool:
    """It runs only the agents that `load` was given."""

    def __init__(self, base_dir: Path, max_concurrent: int) -> None:
        self._base_dir = base_dir
        self._turns = asyncio.Semaphore(max_concurrent)
        self._parents: dict[str, _WarmParent] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await all_of(*(parent.stop() for parent in self._parents.values()))

    async def load(self, agents: Mapping[str, Agent], *, warm_up: bool = True) -> None:
        """Import each agent and see that it takes a task, without running it."""
        for key, agent in agents.items():
            parent = _WarmParent(agent.function, self._base_dir, warm_up=warm_up)
            try:
                await self._parents.setdefault(agent.function, parent).start()
            except (CallFailed, TimeoutError) as failure:
                cause = str(failure) or f"its import takes more than {_IMPORT_TIMEOUT_S} s"
                raise InputError(f"{key}.function = {agent.function!r}: {cause}") from None

    def require(self, agent: Agent) -> None:
        if agent.function not in self._parents:
            raise InvalidArgument(
                f"agent.function {agent.function[:200]!r} is not one that this worker loaded: "
                + (", ".join(sorted(self._parents)) or "it has none")
            )

    @asynccontextmanager
    async def process(self, agent: Agent) -> AsyncIterator[EpisodeProcess]:
        """Waits while `max_concurrent` episodes run. The process ends with the block."""
        async with self._turns:
            try:
                pipe, pid = await self._parents[agent.function].fork()
            except (CallFailed, OSError) as failure:
                raise Internal(f"agent {agent.function} cannot start: {failure!r}") from None
            process = EpisodeProcess(pipe, pid)
            try:
                yield process
            finally:
                process.kill()
                pipe.close()


def _direct() -> dict[str, str]:
    """The variables that keep an agent's calls to its session away from a proxy."""
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if hosts != "*":
        hosts = f"{hosts},{_LOOPBACK}".lstrip(",")
    return {"no_proxy": hosts, "NO_PROXY": hosts}
