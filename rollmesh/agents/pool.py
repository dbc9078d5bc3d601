"""Runs each episode of an agent in a process of its own, which can be killed."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from rollmesh.agents.task import AgentTask
from rollmesh.errors import InputError, Internal, InvalidArgument
from rollmesh.generation.agent import Agent
from rollmesh.generation.settings import Reward
from rollmesh.plugins.environment import hide_from_proc, secret_variables
from rollmesh.plugins.subprocess import IMPORT_TIMEOUT_S, Child, OutputLog, Pipe, unless_failed
from rollmesh.rewards.results import CallFailed, Score
from rollmesh.utils.aio import all_of

_FORK_TIMEOUT_S = 120
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class EpisodeProcess:
    _pipe: Pipe

    async def run(self, task: AgentTask) -> Score:
        """Raises `CallFailed` if the agent raises or its process dies."""
        self._pipe.send(vars(task))
        reply = unless_failed(await self._pipe.receive())
        if "score" not in reply:
            raise CallFailed("its process wrote something that is no reply")
        return Score(**reply["score"])


class _WarmParent:
    def __init__(
        self, function: str, start_child: Callable[[], Awaitable[Child]], *, warm_up: bool
    ) -> None:
        self._job = {"function": function, "warm_up": warm_up}
        self._start_child = start_child
        # A parent that replaces a dead one reads the files as the first did.
        self._sources: dict[str, str] = {}
        self._child: Child | None = None
        self._turn = asyncio.Lock()

    async def start(self) -> socket.socket:
        if self._child and self._child.is_alive:
            return self._child.connection
        await self.stop()
        self._child = child = await self._start_child()
        try:
            with closing(await Pipe.over(child.connection.dup())) as pipe:
                pipe.send(self._job | {"sources": self._sources})
                async with asyncio.timeout(IMPORT_TIMEOUT_S):
                    self._sources |= unless_failed(await pipe.receive())["sources"]
        except BaseException:
            await self.stop()
            raise
        return child.connection

    async def fork(self) -> Pipe:
        async with self._turn:
            control = await self.start()
            ours, theirs = socket.socketpair()
            with theirs:
                pipe = await Pipe.over(ours)
                try:
                    socket.send_fds(control, [b"."], [theirs.fileno()])
                    theirs.close()
                    async with asyncio.timeout(_FORK_TIMEOUT_S):
                        await pipe.receive()
                except BaseException:
                    # A child that comes after all finds its pipe closed, and exits.
                    pipe.close()
                    raise
            return pipe

    async def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            await child.end()


class AgentPool:
    """It runs only the agents that `load` was given."""

    def __init__(self, base_dir: Path, max_concurrent: int) -> None:
        self._base_dir = base_dir
        self._turns = asyncio.Semaphore(max_concurrent)
        self._output = OutputLog("an agent")
        self._parents: dict[str, _WarmParent] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await all_of(*(parent.stop() for parent in self._parents.values()))

    async def load(
        self, agents: Mapping[str, Agent], rewards: Iterable[Reward] = (), *, warm_up: bool = True
    ) -> None:
        """Import each agent and see that it takes a task, without running it.

        `rewards` are the config's, whose `headers_env` an agent must not see.
        """
        secrets = secret_variables(rewards)
        hide_from_proc(secrets)
        for key, agent in agents.items():
            granted = (same.env for same in agents.values() if same.function == agent.function)
            start_child = partial(self._start_child, secrets.difference(*granted))
            parent = _WarmParent(agent.function, start_child, warm_up=warm_up)
            try:
                await self._parents.setdefault(agent.function, parent).start()
            except (CallFailed, TimeoutError) as failure:
                cause = str(failure) or f"its import takes more than {IMPORT_TIMEOUT_S} s"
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
                pipe = await self._parents[agent.function].fork()
            except (CallFailed, OSError) as failure:
                raise Internal(f"agent {agent.function} cannot start: {failure!r}") from None
            with closing(pipe):
                yield EpisodeProcess(pipe)

    async def _start_child(self, withheld: frozenset[str]) -> Child:
        module = "rollmesh.agents.fork_server"
        return await Child.start(module, self._base_dir, withheld, self._output, _direct())


def _direct() -> dict[str, str]:
    """The variables that keep an agent's calls to its session away from a proxy."""
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if hosts != "*":
        hosts = f"{hosts},{_LOOPBACK}".lstrip(",")
    return {"no_proxy": hosts, "NO_PROXY": hosts}
