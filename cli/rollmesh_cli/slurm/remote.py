"""The launcher's handles on another node of its job, and on a service there."""

import asyncio
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollmesh.runs.dir_handle import resolve_fd_paths
from rollmesh.utils.aio import Observable
from rollmesh_cli.launcher.child import Child
from rollmesh_cli.launcher.spawner import Spawner
from rollmesh_cli.slurm import agent
from rollmesh_cli.slurm.client import start_step

# Slurm itself takes five minutes to miss a node, by default.
_SILENCE_S = 120.0
_PAUSES_S = (0, 1, 3)
_KILL_S = 10.0


class Node:
    """A node with the agent in a step. The step starts when it is needed, and again if it ends."""

    def __init__(self, name: str, launcher_host: str, log: Path) -> None:
        self.name = name
        self.children: dict[str, RemoteChild] = {}
        self.frozen: list[str] = []
        self.has_answered = False
        # Why it was given up.
        self.loss = ""
        self._command = [sys.executable, "-P", "-m", agent.__name__, launcher_host]
        self._log = log
        self._connecting = asyncio.Lock()
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None

    async def connect(self) -> bool:
        """Have the agent running. False if the node is lost."""
        async with self._connecting:
            for pause_s in _PAUSES_S:
                if self._writer or self.loss:
                    break
                await asyncio.sleep(pause_s)
                await self._start_agent()
            if not (self._writer or self.loss):
                lines = self._log.read_text(errors="replace").strip().splitlines()
                last = "".join(lines[-1:])
                self.loss = f"the node {self.name} does not answer. {self._log} ends with: {last}"
            return not self.loss

    def send(self, **order: Any) -> None:
        if self._writer:
            self._writer.write(json.dumps(order).encode() + b"\n")

    async def _start_agent(self) -> None:
        link = start_step(self.name, self._command, self._log)
        reader, writer = await asyncio.open_connection(sock=link)
        if await _next_news(reader):
            self._writer, self.has_answered = writer, True
            self._listening = asyncio.create_task(self._listen(reader, writer))
        else:
            writer.close()

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while news := await _next_news(reader):
                self.frozen = news.get("frozen", self.frozen)
                if "name" in news:
                    self.children[news["name"]].hear(news)
                else:
                    # The answer to a heartbeat.
                    self.send()
        finally:
            # An agent that is still there takes this as the order to kill its services.
            writer.close()
            self._writer, self.frozen = None, []
            last = f"(the step on {self.name} has ended; see {self._log})"
            for child in self.children.values():
                if child.is_alive:
                    child.hear({"status": -signal.SIGHUP, "last": last})


async def _next_news(reader: asyncio.StreamReader) -> dict[str, Any] | None:
    """The agent's next line. None if its step has ended, or is silent."""
    with suppress(TimeoutError, ConnectionError):
        async with asyncio.timeout(_SILENCE_S):
            while (line := await reader.readline()).endswith(b"\n"):
                if news := line.partition(agent.PREFIX.encode() + b"{")[2]:
                    return dict(json.loads(b"{" + news))
    return None


class RemoteChild(Child):
    """A service on another node, as far as the agent there has reported on it."""

    def __init__(self, name: str, flags: list[str], log: Path, spawner: Spawner, node: Node):
        super().__init__(name, flags, log, spawner)
        self.node, self._node = node.name, node
        node.children[name] = self
        # Since its latest start.
        self._news: Observable[dict[str, Any]] = Observable({"status": 0})

    @property
    def pid(self) -> int:
        return int(self._news.value.get("pid", 0))

    @property
    def is_alive(self) -> bool:
        return "status" not in self._news.value

    @property
    def is_frozen(self) -> bool:
        return self.is_alive and self.name in self._node.frozen

    def hear(self, news: dict[str, Any]) -> None:
        """Take in what has become of the service."""
        self.address = news.get("address", self.address)
        self.metrics_address = news.get("metrics", self.metrics_address)
        self.exit_reason = news.get("reason", self.exit_reason)
        self._news.set(self._news.value | news)

    def send(self, number: signal.Signals) -> None:
        if self.is_alive:
            self._node.send(name=self.name, signal=number)

    async def spawn(self) -> None:
        self.is_lost = not await self._node.connect()
        self.exit_reason = self._node.loss
        self._news.set({"status": 1} if self.is_lost else {})
        variables = {**self._spawner.variables, **self.variables}
        # A pinned folder's path means something else on another node.
        self._node.send(
            name=self.name,
            flags=[resolve_fd_paths(flag) for flag in self.flags],
            variables={name: resolve_fd_paths(value) for name, value in variables.items()},
            log=resolve_fd_paths(str(self.log)),
        )

    async def read_report(self) -> bool:
        await self._news.until(bool)
        return self.is_alive

    async def wait(self) -> int:
        return int((await self._news.until(lambda news: "status" in news))["status"])

    async def stop(self, timeout_s: float) -> None:
        for number, patience_s in ((signal.SIGTERM, timeout_s), (signal.SIGKILL, _KILL_S)):
            self.send(number)
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await self.wait()

    def last_message(self) -> str:
        return str(self._news.value.get("last", ""))
