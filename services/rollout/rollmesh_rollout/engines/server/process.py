"""The server's process: one that the worker starts and kills, or one that it attaches to."""

import asyncio
import json
import logging
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil
import torch

from rollmesh.config.engines import ServerSpec
from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.memory.errors import out_of_memory
from rollmesh.memory.gpu import device_bytes
from rollmesh.memory.settings import choose_settings
from rollmesh.models.hub import model_folder
from rollmesh.models.loading import compute_dtype
from rollmesh.rpc.addresses import reserved_port
from rollmesh.rpc.credentials import BEARER_TOKEN_VARIABLE, ENGINE_KEY_VARIABLE
from rollmesh.rpc.retry import RETRY_DEADLINE_S
from rollmesh.utils.aio import cancel, race
from rollmesh.utils.process import kill_trees
from rollmesh.v1.weights_pb2 import Devices
from rollmesh.weights import devices
from rollmesh_rollout.engines.server.base import LaunchOptions, ServerKind
from rollmesh_rollout.engines.server.client import HttpClient
from rollmesh_rollout.engines.server.errors import ServerFailed
from rollmesh_rollout.engines.server.interpreter import engine_python

log = logging.getLogger(__name__)

_POLL_S = 0.25
_START_TIMEOUT_S = 3600
_EXIT_TIMEOUT_S = 60
# Enough for the tracebacks of a server's end.
_LOG_TAIL_LINES = 200
_OUT_OF_MEMORY = re.compile(r"error\b.*(out of memory|not enough memory)", re.IGNORECASE)
# A server builds a processor for a model that could also read images.
_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "chat_template.json"),
)


@dataclass(frozen=True)
class RunningServer:
    """A server that is up."""

    http: HttpClient
    # Ends with the cause, once the server is known to be gone.
    exit: Awaitable[str]


class ServerProcess(Protocol):
    """Where the engine gets a server from, at its start and after each failure."""

    def running(self) -> AbstractAsyncContextManager[RunningServer]:
        """Yield once the server is up. Raises `ServerFailed` if it does not come up."""

    async def describe_devices(self) -> Devices:
        """What its servers compute on. Empty if that is not known."""


class AttachedServer:
    """The server at `rollout.engine_url`, which someone else starts and restarts."""

    def __init__(self, spec: ServerSpec, kind: ServerKind, url: str, timeout_s: float) -> None:
        self._spec = spec
        self._kind = kind
        self._url = url
        self._timeout_s = timeout_s

    @asynccontextmanager
    async def running(self) -> AsyncIterator[RunningServer]:
        key = os.environ[ENGINE_KEY_VARIABLE]
        async with HttpClient(self._spec, self._url, key, self._timeout_s) as http:
            log.info("waiting for %s", http)
            await _until_ready(http, self._kind.ready_path, RETRY_DEADLINE_S)
            yield RunningServer(http, asyncio.get_running_loop().create_future())

    async def describe_devices(self) -> Devices:
        return Devices()


class ManagedServer:
    """A child process of the worker, on loopback, with a new port and key at each start."""

    def __init__(
        self, spec: ServerSpec, kind: ServerKind, config: RunConfig, worker_index: int
    ) -> None:
        self._spec = spec
        self._kind = kind
        self._config = config
        self._gpus = _pick_gpus(config.rollout.gpus, config.rollout.tensor_parallel, worker_index)
        device = torch.device("cuda", self._gpus[0]) if self._gpus else torch.device("cpu")
        self._dtype = str(compute_dtype(config.model.dtype, device)).removeprefix("torch.")
        settings = choose_settings(config, device_bytes(device))
        self._cache_tokens = settings.cache_tokens if settings.caps_server else None
        self._folder = model_folder(config.model.source, weights=True, also=_PROCESSOR_FILES)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[RunningServer]:
        log_tail: deque[str] = deque(maxlen=_LOG_TAIL_LINES)
        try:
            async with self._started(log_tail) as server:
                yield server
        except ServerFailed:
            self._require_memory(log_tail)
            raise
        self._require_memory(log_tail)

    async def describe_devices(self) -> Devices:
        if not self._gpus:
            return Devices(**devices.describe_devices(()))
        command = [engine_python(self._config), "-P", devices.__file__]
        probe = await asyncio.to_thread(
            subprocess.run, command, env=self._environment(), capture_output=True, text=True
        )
        if probe.returncode:
            log.warning("the NCCL of %s is unknown: %s", self._spec.title, probe.stderr[-500:])
            return Devices()
        return Devices(**json.loads(probe.stdout.splitlines()[-1]))

    def _require_memory(self, log_tail: deque[str]) -> None:
        """A server that has failed for want of GPU memory would do so again."""
        if self._gpus and (line := next(filter(_OUT_OF_MEMORY.search, log_tail), None)):
            raise out_of_memory(self._config, "rollout", line)

    @asynccontextmanager
    async def _started(self, log_tail: deque[str]) -> AsyncIterator[RunningServer]:
        key, timeout_s = secrets.token_hex(24), self._config.rollout.engine_timeout_s
        with (
            # The server binds it only after its imports, which can take a minute.
            reserved_port() as port,
            tempfile.TemporaryDirectory(prefix=f"rollmesh-{self._spec.package}-") as scratch,
        ):
            shared = self._environment() | {ENGINE_KEY_VARIABLE: key, "TMPDIR": scratch}
            model = self._folder, self._dtype, not self._gpus, self._cache_tokens
            options = LaunchOptions(*model, port, Path(scratch), shared)
            arguments, environment = self._kind.command(options)
            process = await asyncio.create_subprocess_exec(
                *(engine_python(self._config), "-P", *arguments),
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            log.info("starting %s as process %d", self._spec.title, process.pid)
            tree = _process_tree(process.pid)
            exited = asyncio.create_task(_until_exit(process, self._spec.title, key, log_tail))
            try:
                async with HttpClient(
                    self._spec, f"http://127.0.0.1:{port}", key, timeout_s
                ) as http:
                    ready = _until_ready(http, self._kind.ready_path, _START_TIMEOUT_S)
                    if cause := await race(ready, asyncio.shield(exited)):
                        raise ServerFailed(cause)
                    # Listed now, since they cannot be found once their parent has died.
                    tree += _process_tree(process.pid)
                    yield RunningServer(http, asyncio.shield(exited))
            finally:
                kill_trees(tree)
                await cancel(exited)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_EXIT_TIMEOUT_S):
                        await process.communicate()

    def _environment(self) -> dict[str, str]:
        # Our own PYTHONPATH would mix two environments.
        dropped = {BEARER_TOKEN_VARIABLE, "PYTHONPATH"}
        environment = {name: value for name, value in os.environ.items() if name not in dropped}
        # A server compiles kernels with programs such as ninja, which pip puts beside its Python.
        if python := shutil.which(engine_python(self._config)):
            folders = os.path.dirname(os.path.abspath(python)), os.environ.get("PATH", os.defpath)
            environment["PATH"] = os.pathsep.join(folders)
        if self._config.weights.transport != "broadcast":
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if not self._gpus:
            # The launcher's tuning is for the torch engine.
            environment.pop("GLIBC_TUNABLES", None)
            return environment | {
                "CUDA_VISIBLE_DEVICES": "",
                # Compiling costs minutes on a CPU, and gains little.
                "TORCH_COMPILE_DISABLE": "1",
                "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
            }
        # Our ids count within what we may see ourselves.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        ids = (visible.split(",")[gpu] if visible else str(gpu) for gpu in self._gpus)
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(ids)}


def _pick_gpus(listed: tuple[int, ...] | None, count: int, worker_index: int) -> tuple[int, ...]:
    """Workers take the listed GPUs in turn. With no list, the first ones if there are any."""
    available = torch.cuda.device_count()
    if listed is None:
        listed = tuple(range(count)) if available else ()
    if listed and max(listed) >= available:
        raise InputError(f"the engine needs the GPUs {list(listed)}, but torch finds {available}")
    return listed[worker_index * count % (len(listed) or 1) :][:count]


def _process_tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


async def _until_ready(http: HttpClient, path: str, timeout_s: float) -> None:
    deadline = asyncio.get_running_loop().time() + timeout_s
    while True:
        try:
            await http.get(path)
            return
        except ServerFailed as failure:
            if asyncio.get_running_loop().time() > deadline:
                raise InputError(f"{http} does not respond: {failure}") from None
        await asyncio.sleep(_POLL_S)


async def _until_exit(
    process: asyncio.subprocess.Process, title: str, key: str, log_tail: deque[str]
) -> str:
    """Pass its output into our log, and return its exit status with the last error in there."""

    async def read() -> None:
        assert process.stdout is not None
        while data := await process.stdout.read(2**16):
            text = data.decode(errors="replace").replace(key, "***")
            for line in filter(None, text.splitlines()):
                log.warning("%s: %s", title, line)
                log_tail.append(line.strip()[:500])

    reading = asyncio.create_task(read())
    try:
        # `wait` would also wait for children that still hold the pipe.
        while process.returncode is None:
            await asyncio.sleep(_POLL_S)
    finally:
        await cancel(reading)
    errors = ["see the worker's log", *(line for line in log_tail if "error:" in line.lower())]
    return f"it ended with status {process.returncode}: {errors[-1]}"
