"""Runs reward functions in processes that can be killed.

Each process has a pipe of its own, so killing one cannot leave a shared queue locked, and they
start on demand, so a high `max_concurrent` costs nothing until it is used.
"""

import asyncio
import json
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from rollmesh.config.algorithm_keys import TEACHER_KEY_VARIABLE
from rollmesh.generation.settings import RewardCall
from rollmesh.limits import MAX_REQUEST_BYTES
from rollmesh.rewards.results import CallFailed, Score
from rollmesh.rewards.sample import RewardSample, SampleContext
from rollmesh.rpc.credentials import BEARER_TOKEN_VARIABLE, ENGINE_KEY_VARIABLE
from rollmesh.tasks import all_of

_SECRETS = {BEARER_TOKEN_VARIABLE, ENGINE_KEY_VARIABLE, TEACHER_KEY_VARIABLE}
_IMPORT_TIMEOUT_S = 300
_MAX_ERROR_CHARACTERS = 1000


async def start_process(
    module: str, pipe: socket.socket, base_dir: Path, variables: dict[str, str]
) -> asyncio.subprocess.Process:
    """For users' code. Its arguments are the pipe, its parent and the project's folder."""
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-u", "-m", module),
        *(str(pipe.fileno()), str(os.getpid()), str(base_dir)),
        pass_fds=[pipe.fileno()],
        stdin=asyncio.subprocess.DEVNULL,
        # What it prints must not end up in the output of `check --json`.
        stdout=2,
        # It may run what a model wrote.
        env={name: os.environ[name] for name in os.environ.keys() - _SECRETS} | variables,
    )


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


class _Process:
    def __init__(
        self,
        child: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._child = child
        self._reader = reader
        self._writer = writer
        self.imported: set[tuple[str, str]] = set()
        self._awaiting_reply = False

    @classmethod
    async def start(cls, base_dir: Path) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_REQUEST_BYTES)
            child = await start_process("rollmesh.rewards.process", theirs, base_dir, {})
        return cls(child, reader, writer)

    @property
    def is_reusable(self) -> bool:
        return not self._awaiting_reply and self._child.returncode is None

    async def ask(self, job: dict[str, Any], timeout_s: float | None) -> dict[str, Any]:
        self._awaiting_reply = True
        try:
            async with asyncio.timeout(timeout_s):
                self._writer.write(json.dumps(job).encode() + b"\n")
                line = await self._reader.readuntil()
        except TimeoutError:
            raise CallFailed(f"timed out after {timeout_s:g} s", "timeout") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            raise CallFailed("its process exited or crashed") from None
        self._awaiting_reply = False
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise CallFailed(
                reply["error"][:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode(),
                reply["kind"],
                traceback=reply.get("traceback"),
            )
        return reply

    async def kill(self) -> None:
        """End it, with any programs that the reward started."""
        if self._child.returncode is None:
            kill_tree(self._child.pid)
        self._writer.close()
        await self._child.wait()


class ProcessRunner:
    """It starts a process whenever none is idle, so its caller bounds the calls at once."""

    def __init__(self, base_dir: Path) -> None:
        self._base_dir = base_dir
        self._sources: dict[str, str] = {}
        self._idle: list[_Process] = []

    async def close(self) -> None:
        await all_of(*(process.kill() for process in self._idle))

    async def check(self, call: RewardCall) -> None:
        """Import the function and see that it takes its arguments, without calling it."""
        async with self._process() as process:
            await self._import(process, call)

    async def run(
        self,
        call: RewardCall,
        samples: Sequence[RewardSample],
        contexts: Sequence[SampleContext],
        timeout_s: float | None,
        timer: Callable[[], AbstractContextManager[Any]],
    ) -> list[Score]:
        job = _job(call) | {"samples": [*map(vars, samples)], "contexts": [*map(vars, contexts)]}
        async with self._process() as process:
            # The clock starts only once the process has imported the function.
            if (call.function, call.style) not in process.imported:
                await self._import(process, call)
            with timer():
                reply = await process.ask(job, timeout_s)
        self._sources = reply["sources"] | self._sources
        return [Score(**score) for score in reply["scores"]]

    async def _import(self, process: _Process, call: RewardCall) -> None:
        reply = await process.ask(_job(call) | {"sources": self._sources}, _IMPORT_TIMEOUT_S)
        self._sources = reply["sources"] | self._sources
        process.imported.add((call.function, call.style))

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[_Process]:
        process = self._idle.pop() if self._idle else await _Process.start(self._base_dir)
        try:
            yield process
        finally:
            if process.is_reusable:
                self._idle.append(process)
            else:
                await process.kill()


def _job(call: RewardCall) -> dict[str, Any]:
    return call.model_dump(include={"function", "mode", "style", "kwargs", "key"})
