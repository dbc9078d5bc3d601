"""The server behind the engine: one that the worker runs, or one that it attaches to."""

import asyncio
import logging
import os
import secrets
import socket
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError
from rollmesh.models.hub import model_folder
from rollmesh.rpc.credentials import BEARER_TOKEN_VARIABLE, ENGINE_KEY_VARIABLE
from rollmesh.rpc.retry import PATIENCE_S
from rollmesh.utils.aio import cancel, race
from rollmesh_rollout.engines.server.client import Api, ServerFailed
from rollmesh_rollout.engines.server.interpreter import engine_python
from rollmesh_rollout.engines.sglang.routed_experts import RECORDING_FLAG

log = logging.getLogger(__name__)

_POLL_S = 0.25
_START_S = 3600
_DYING_S = 60
# SGLang keeps the last few places of the context free, where we would go on with an answer.
_CONTEXT_MARGIN = 8
# SGLang builds a processor for a model that could also read images.
_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "chat_template.json"),
)
_CPU_FLAGS = (
    "--device=cpu",
    "--attention-backend=torch_native",
    # Unused, but naming one skips a search that binds every interface.
    "--nccl-port=0",
    # Or the cache takes most of the free memory.
    "--max-total-tokens=16384",
    # Or its scheduler spins on a core that the trainer needs.
    "--sleep-on-idle",
)


@dataclass(frozen=True)
class Running:
    api: Api
    # Ends with the cause, once the server is known to be gone.
    death: Awaitable[str]


class Server(Protocol):
    def running(self) -> AbstractAsyncContextManager[Running]:
        """Yields once it answers. Raises `ServerFailed` if it does not come up."""


class AttachedServer:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Running]:
        async with Api(self._url, os.environ[ENGINE_KEY_VARIABLE], self._timeout_s) as api:
            log.info("waiting for SGLang at %s", api.url)
            await _until_it_answers(api, PATIENCE_S)
            # A worker before this one may have died in the middle of an update.
            with suppress(ServerFailed):
                await api.post("end_weight_update")
            yield Running(api, asyncio.get_running_loop().create_future())


class OwnServer:
    def __init__(
        self, config: RunConfig, gpus: tuple[int, ...], dtype: str, context_length: int | None
    ) -> None:
        self._config = config
        self._folder = model_folder(config.model.source, weights=True, also=_PROCESSOR_FILES)
        self._gpus = gpus
        self._dtype = dtype
        self._context_length = context_length

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Running]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        key, timeout_s = secrets.token_hex(24), self._config.rollout.engine_timeout_s
        with tempfile.TemporaryDirectory(prefix="rollmesh-sglang-") as folder:
            process = await asyncio.create_subprocess_exec(
                *(
                    engine_python(self._config),
                    "-P",
                    Path(__file__).parents[1] / "sglang/launch.py",
                ),
                *self._flags(port),
                env=self._environment(key, Path(folder)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            log.info("starting SGLang as process %d", process.pid)
            family = _Family(process.pid)
            death = asyncio.create_task(_until_it_ends(process, key))
            try:
                async with Api(f"http://127.0.0.1:{port}", key, timeout_s) as api:
                    if cause := await race(_until_it_answers(api, _START_S), asyncio.shield(death)):
                        raise ServerFailed(cause)
                    family.note()
                    yield Running(api, asyncio.shield(death))
            finally:
                family.kill()
                await cancel(death)
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.communicate(), _DYING_S)

    def _flags(self, port: int) -> list[str]:
        rollout, context = self._config.rollout, self._context_length
        return [
            *(() if self._gpus else _CPU_FLAGS),
            *([f"--context-length={context + _CONTEXT_MARGIN}"] if context else []),
            "--log-level=warning",
            "--skip-server-warmup",
            *([RECORDING_FLAG] if self._config.algorithm.routing_replay else []),
            *rollout.engine_args,
            f"--model-path={self._folder}",
            f"--dtype={self._dtype}",
            f"--tp-size={rollout.tensor_parallel}",
            "--host=127.0.0.1",
            f"--port={port}",
            "--skip-tokenizer-init",
            "--incremental-streaming-output",
        ]

    def _environment(self, key: str, folder: Path) -> dict[str, str]:
        # Our own PYTHONPATH would mix two environments.
        dropped = {BEARER_TOKEN_VARIABLE, "PYTHONPATH"}
        environment = {
            # SGLang's processes can name themselves only while their first variable is untouched.
            "ROLLMESH_SGLANG": "1",
            **{name: value for name, value in os.environ.items() if name not in dropped},
            ENGINE_KEY_VARIABLE: key,
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            # A TCP rendezvous would listen on every interface, and a file opens no port.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "store").as_uri(),
            "SGLANG_HOST_IP": "127.0.0.1",
            "TMPDIR": str(folder),
        }
        if self._config.weights.transport != "broadcast":
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if not self._gpus:
            # The launcher's tuning is for our engine.
            environment.pop("GLIBC_TUNABLES", None)
            return environment | {
                "ROLLMESH_SGLANG_ON_CPU": "1",
                "CUDA_VISIBLE_DEVICES": "",
                # Compiling costs minutes on a CPU, and gains little.
                "TORCH_COMPILE_DISABLE": "1",
                "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
            }
        # Our ids count within what we may see ourselves.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        ids = (visible.split(",")[gpu] if visible else str(gpu) for gpu in self._gpus)
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(ids)}


class _Family:
    """A server's processes, remembered so that they can be killed after their parent has died."""

    def __init__(self, pid: int) -> None:
        self._members: set[psutil.Process] = set()
        with suppress(psutil.NoSuchProcess):
            self._members.add(psutil.Process(pid))

    def note(self) -> None:
        for member in list(self._members):
            with suppress(psutil.NoSuchProcess):
                self._members.update(member.children(recursive=True))

    def kill(self) -> None:
        self.note()
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                member.kill()


async def _until_it_answers(api: Api, patience_s: float) -> None:
    deadline = asyncio.get_running_loop().time() + patience_s
    while True:
        try:
            await api.get("model_info")
            return
        except ServerFailed as failure:
            if asyncio.get_running_loop().time() > deadline:
                raise InputError(f"SGLang at {api.url} does not answer: {failure}") from None
        await asyncio.sleep(_POLL_S)


async def _until_it_ends(process: asyncio.subprocess.Process, key: str) -> str:
    """Passes its output into our log, and returns the last words that tell of an error."""
    errors: deque[str] = deque(["see the worker's log"], maxlen=1)

    async def read() -> None:
        assert process.stdout is not None
        while data := await process.stdout.read(2**16):
            for line in filter(
                None, data.decode(errors="replace").replace(key, "***").splitlines()
            ):
                log.warning("SGLang: %s", line)
                if "error:" in line.lower():
                    errors.append(line.strip()[:500])

    reading = asyncio.create_task(read())
    try:
        # `wait` would also wait for children that still hold the pipe.
        while process.returncode is None:
            await asyncio.sleep(_POLL_S)
    finally:
        await cancel(reading)
    return f"it ended with status {process.returncode}: {errors[0]}"
