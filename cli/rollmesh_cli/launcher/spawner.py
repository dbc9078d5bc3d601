"""Creates the processes of a local mesh's services, by fork where that spares their imports."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Self

from rollmesh.config.resolve import RunConfig
from rollmesh.limits import MIB
from rollmesh.plugins.environment import secret_variables
from rollmesh_cli.launcher.fork_server import ForkedProcess, ForkServer
from rollmesh_cli.runtime.cpu_threads import torch_variables
from rollmesh_cli.runtime.setup import has_gpus

Process = asyncio.subprocess.Process | ForkedProcess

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


class Spawner:
    """Starts `rollmesh serve` processes, each a child of this one, in a session of its own.

    Ctrl-C then reaches the launcher alone, which stops the services in order.
    """

    def __init__(self, clock_fd: int | None = None) -> None:
        # For every service. They may be secret, so they stay off the command line.
        self.variables: Mapping[str, str] = {}
        self._clock_fds = [] if clock_fd is None else [clock_fd]
        self._fork_servers: dict[str, ForkServer] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._fork_servers.values():
            server.close()

    def warm_up(self, config: RunConfig) -> None:
        """Begin the imports of the services that need torch or transformers."""
        # A library may start CUDA as it is imported, and CUDA does not survive a fork.
        if sys.platform != "linux" or has_gpus():
            return
        secrets = secret_variables(config.rewards.values())
        trainer = torch_variables("trainer", config, config.trainer.ranks, shares_cores=True)
        worker = torch_variables("rollout", config, 1, shares_cores=True)
        servers = self._fork_servers
        servers["trainer"] = ForkServer(_environment("trainer"), trainer, secrets, self._clock_fds)
        # OpenMP reads its thread count as it loads, so each count needs a server of its own.
        servers["rollout"] = servers["driver"] = (
            servers["trainer"]
            if worker == trainer
            else ForkServer(_environment("rollout"), worker, secrets, self._clock_fds)
        )

    async def spawn(self, service: str, flags: Sequence[str], link_fd: int, log_fd: int) -> Process:
        """Start a service, with its end of the parent link, and the file for its output."""
        arguments = ["serve", service, *flags, *(f"--clock-fd={fd}" for fd in self._clock_fds)]
        server = self._fork_servers.get(service)
        if server and (forked := await server.fork(arguments, self.variables, link_fd, log_fd)):
            return forked
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "rollmesh_cli", *arguments, f"--supervisor-fd={link_fd}"),
            pass_fds=[link_fd, *self._clock_fds],
            stdin=asyncio.subprocess.DEVNULL,
            stdout=log_fd,
            stderr=log_fd,
            env={**_environment(service), **self.variables},
            start_new_session=True,
        )


def _environment(service: str) -> dict[str, str]:
    environment = dict(os.environ)
    # A cluster's scheduler may have set it for us, and it would make the trainer one rank of many.
    environment.pop("RANK", None)
    if service in ("trainer", "rollout") and not has_gpus():
        tunables = ":".join(f"glibc.malloc.{each}" for each in _MALLOC_TUNING)
        environment.setdefault("GLIBC_TUNABLES", tunables)
    return environment | _SINGLE_THREADED
