"""Runs rewards in processes that can be killed.

Each process has a pipe of its own, so killing one cannot leave a shared queue locked, and they
start on demand, so a high `max_concurrent` costs nothing until it is used.
"""

import asyncio
import json
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil
from prometheus_client import CollectorRegistry

from rollmesh.errors import InputError, Internal
from rollmesh.generation.settings import Reward
from rollmesh.limits import MAX_REQUEST_BYTES
from rollmesh.rewards.metrics import RewardMetrics
from rollmesh.rewards.results import Score
from rollmesh.rewards.sample import RewardSample
from rollmesh.rpc.credentials import BEARER_TOKEN_VARIABLE, ENGINE_KEY_VARIABLE
from rollmesh.tasks import all_of
from rollmesh.telemetry.logs import fields

log = logging.getLogger(__name__)

_SECRETS = {BEARER_TOKEN_VARIABLE, ENGINE_KEY_VARIABLE}
_IMPORT_TIMEOUT_S = 300
_MAX_ERROR_CHARACTERS = 1000


class _CallFailed(Exception):
    def __init__(self, cause: str, traceback: str | None = None) -> None:
        super().__init__(cause)
        self.traceback = traceback


class _TimedOut(_CallFailed):
    pass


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
        self.imported: set[str] = set()
        self._awaiting_reply = False

    @classmethod
    async def start(cls, base_dir: Path) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=ours, limit=MAX_REQUEST_BYTES)
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", "rollmesh.rewards.process"),
                *(str(theirs.fileno()), str(os.getpid()), str(base_dir)),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                # What a reward prints must not end up in the output of `check --json`.
                stdout=2,
                # A reward may run what a model wrote.
                env={name: os.environ[name] for name in os.environ.keys() - _SECRETS},
            )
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
            raise _TimedOut(f"timed out after {timeout_s:g} s") from None
        except (asyncio.IncompleteReadError, ConnectionError):
            raise _CallFailed("its process exited or crashed") from None
        self._awaiting_reply = False
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise _CallFailed(reply["error"][:_MAX_ERROR_CHARACTERS], reply.get("traceback"))
        return reply

    async def kill(self) -> None:
        """End it, with any programs that the reward started."""
        if self._child.returncode is None:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(self._child.pid)
                for process in (root, *root.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        self._writer.close()
        await self._child.wait()


class RewardPool:
    """It imports whatever function it is asked for, so its caller must vouch for the name."""

    def __init__(
        self, base_dir: Path, max_concurrent: int, registry: CollectorRegistry | None = None
    ) -> None:
        self._metrics = RewardMetrics(registry)
        self._base_dir = base_dir
        self._turns = asyncio.Semaphore(max_concurrent)
        self._sources: dict[str, str] = {}
        self._idle: list[_Process] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await all_of(*(process.kill() for process in self._idle))

    async def check(self, rewards: dict[str, Reward]) -> None:
        """Import each reward and see that it takes its arguments, without calling it."""
        for key, reward in rewards.items():
            self._metrics.expect(reward.function)
            try:
                async with self._process() as process:
                    await self._import(process, reward)
            except _CallFailed as failure:
                raise InputError(f"{key}.function = {reward.function!r}: {failure}") from None

    async def score(self, reward: Reward, samples: Sequence[RewardSample]) -> list[Score]:
        """A score for each sample. Raises `Internal` for an error under the policy "fail"."""
        if reward.mode == "group":
            return await self._score_with_retries(reward, samples)
        scored = await all_of(*(self._score_with_retries(reward, [sample]) for sample in samples))
        return [score for (score,) in scored]

    async def _score_with_retries(
        self, reward: Reward, samples: Sequence[RewardSample]
    ) -> list[Score]:
        job = _job(reward) | {"samples": [vars(sample) for sample in samples]}
        for _ in range(1 + reward.retries):
            try:
                # The clock starts only once a process is free and has imported the function.
                async with self._process() as process:
                    if reward.function not in process.imported:
                        await self._import(process, reward)
                    with self._metrics.seconds.labels(reward.function).time():
                        reply = await process.ask(job, reward.timeout_s)
                self._sources = reply["sources"] | self._sources
                self._metrics.calls.labels(reward.function, "ok").inc()
                return [Score(**score) for score in reply["scores"]]
            except _CallFailed as failure:
                outcome = "timeout" if isinstance(failure, _TimedOut) else "error"
                self._metrics.calls.labels(reward.function, outcome).inc()
                error = f"reward {reward.function} failed: {failure}"
                log.warning("%s", error, extra=fields(exception=failure.traceback))
        if reward.on_error == "fail":
            raise Internal(error)
        return [Score(0.0 if reward.on_error == "zero" else None, error=error)] * len(samples)

    async def _import(self, process: _Process, reward: Reward) -> None:
        reply = await process.ask(_job(reward) | {"sources": self._sources}, _IMPORT_TIMEOUT_S)
        self._sources = reply["sources"] | self._sources
        process.imported.add(reward.function)

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[_Process]:
        async with self._turns:
            process = self._idle.pop() if self._idle else await _Process.start(self._base_dir)
            try:
                yield process
            finally:
                if process.is_reusable:
                    self._idle.append(process)
                else:
                    await process.kill()


def _job(reward: Reward) -> dict[str, Any]:
    return reward.model_dump(include={"function", "mode", "kwargs", "key"})
