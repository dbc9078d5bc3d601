"""The two ways in which a chaos run starts its mesh."""

import asyncio
import json
import os
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import psutil

from benchmarks.common.harness import ROLLMESH, set_flags
from benchmarks.reliability.chaos.network import Link, Relay
from rollmesh.client import Client
from rollmesh.config.load import load_config
from rollmesh.rpc.addresses import reserved_port
from rollmesh.runs.bearer_token import client_credentials
from rollmesh.runs.run_dir import RunDir
from rollmesh.v1 import staleness_pb2 as pb
from rollmesh_cli.runtime.service_options import PEERS

TIMEOUT_S = 600
_POLL_S = 0.05


class Failure(Exception):
    """The run did not survive its faults."""


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Mesh:
    """`rollmesh train`, whose own supervisor restarts what dies."""

    def __init__(self, config: Path, sets: Sequence[str]) -> None:
        self.job = config.parent
        self.folder = RunDir(self.job / "run")
        self.config = load_config(config, sets)
        self.workers = [f"rollout-{index}" for index in range(self.config.rollout.workers)]
        self.sets = list(sets)
        self._path = str(config)
        self._started: dict[str, psutil.Popen] = {}
        self._client: tuple[list[str], Client] | None = None
        self._version = 0
        # A stuck process, which the mesh has to end by itself before it counts as whole.
        self.doomed: psutil.Process | None = None

    async def start(self) -> None:
        self.train()

    async def close(self) -> None:
        await self.kill_everything()
        if self._client:
            await self._client[1].close()

    def train(self) -> psutil.Popen:
        # What a killed launcher left would tell of processes that are gone.
        self.folder.mesh.unlink(missing_ok=True)
        return self._spawn("launcher", "train", self._path, "--resume", *set_flags(self.sets))

    def process(self, name: str) -> psutil.Process:
        return psutil.Process(self._listed()[name]["pid"])

    def is_running(self, name: str) -> bool:
        with suppress(psutil.NoSuchProcess):
            return is_alive(self.process(name))
        return False

    def restart(self, name: str) -> None:
        """Nothing to do: the supervisor restarts it."""

    def processes(self) -> list[psutil.Process]:
        found: list[psutil.Process] = []
        for root in self._started.values():
            with suppress(psutil.NoSuchProcess):
                found += [root, *root.children(recursive=True)]
        return found

    async def kill_everything(self) -> None:
        await self.kill(self.processes(), everything=True)

    async def kill(self, victims: Iterable[psutil.Process], *, everything: bool = False) -> None:
        victims = list(victims)
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        for name, process in list(self._started.items()):
            if everything or process in victims:
                await asyncio.to_thread(self._started.pop(name).wait)
        await self.until(lambda: not any(map(is_alive, victims)), "the killed processes to end")

    async def until(
        self, condition: Callable[[], object], what: str, timeout_s: float = TIMEOUT_S
    ) -> None:
        if not await self.within(timeout_s, condition):
            raise Failure(f"waited {timeout_s} s for {what}")

    async def within(
        self, seconds: float, condition: Callable[[], object], poll_s: float | None = None
    ) -> bool:
        """Whether the condition, which may be async, came true in time.

        By default it is asked less often as the wait grows, since asking takes the mesh's cores.
        """
        began = time.monotonic()
        while (waited_s := time.monotonic() - began) < seconds:
            result = condition()
            if await result if isinstance(result, Awaitable) else result:
                return True
            for name, process in self._started.items():
                if process is not self.doomed and (status := process.poll()) is not None:
                    exit_reason = self._output(name).read_text(errors="replace")[-1500:]
                    raise Failure(f"{name} ended by itself, with status {status}:\n{exit_reason}")
            await asyncio.sleep(poll_s or min(1, _POLL_S + waited_s / 15))
        return False

    async def status(self) -> pb.GetStatusResponse | None:
        """None while the staleness service is away."""
        with suppress(grpc.aio.AioRpcError, FileNotFoundError, TimeoutError):
            client = await self._connect()
            async with asyncio.timeout(1):
                status = await client.status()
            if status.run.weights.version < self._version:
                raise Failure(f"the version went back from {self._version}")
            self._version = status.run.weights.version
            return status
        return None

    async def fleet(self) -> dict[str, int] | None:
        """The version of each healthy worker, or None while the router is away."""
        with suppress(grpc.aio.AioRpcError, FileNotFoundError, TimeoutError):
            client = await self._connect()
            async with asyncio.timeout(1):
                workers = await client.workers()
            return {worker.address: worker.version for worker in workers}
        return None

    async def is_whole(self) -> bool:
        """Whether every service is alive, and every worker is in the fleet."""
        if self.doomed and is_alive(self.doomed):
            return False
        status, fleet = await self.status(), await self.fleet()
        if status is None or fleet is None or len(fleet) != len(self.workers):
            return False
        has_peers = {pb.ROLE_TRAINER, pb.ROLE_DRIVER} <= {peer.role for peer in status.peers}
        return has_peers and all(map(self.is_running, self.services))

    @property
    def services(self) -> list[str]:
        return ["staleness", "router", "trainer", "driver", *self.workers]

    def _address(self, name: str) -> str:
        return str(self._listed()[name]["address"])

    def _listed(self) -> dict[str, dict[str, int]]:
        services = json.loads(self.folder.mesh.read_bytes())["services"]
        return {service["name"]: service for service in services}

    async def _connect(self) -> Client:
        addresses = [self._address("staleness"), self._address("router")]
        if self._client and self._client[0] != addresses:
            await self._client[1].close()
            self._client = None
        if self._client is None:
            staleness, router = addresses
            credentials = client_credentials(self.folder, self.config)
            client = Client(
                staleness=staleness, router=router, patience_s=0, credentials=credentials
            )
            self._client = addresses, client
        return self._client[1]

    def _output(self, name: str) -> Path:
        return self.job / "launcher.log" if name == "launcher" else self.folder.log(name)

    def _spawn(self, name: str, *arguments: str) -> psutil.Popen:
        # Threads spin while they wait for each other, so a step on busy cores would take seconds.
        command, env = [*ROLLMESH, *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
        with self._output(name).open("ab") as log:
            process = psutil.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._started[name] = process
        return process


class ProxiedMesh(Mesh):
    """A `rollmesh serve` for each service, as under Compose, with proxies on every connection."""

    def __init__(self, config: Path, sets: Sequence[str]) -> None:
        super().__init__(config, sets)
        self._ports = ExitStack()

    async def start(self) -> None:
        self.folder.logs.mkdir(parents=True)
        ports = {name: self._ports.enter_context(reserved_port()) for name in self.services}
        self._listens = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        self.relays = {name: Relay(address) for name, address in self._listens.items()}
        # A worker has one address, by which the router and other workers call it.
        pairs = [("router", name) for name in self.workers]
        pairs += [(name, peer) for name in self.services for peer in PEERS[_kind(name)]]
        self.links = {pair: Link(self.relays[pair[1]].address) for pair in pairs}
        for proxy in (*self.relays.values(), *self.links.values()):
            await proxy.start()
        for name in self.services:
            self.restart(name)

    async def close(self) -> None:
        await super().close()
        for proxy in (*self.links.values(), *self.relays.values()):
            await proxy.stop()
        self._ports.close()

    async def is_whole(self) -> bool:
        """Replaces a doomed service once it has ended, as a container's runtime would."""
        for name, process in list(self._started.items()):
            if process is self.doomed and process.poll() is not None:
                for link in self.links.values():
                    link.state.set("open")
                self.restart(name)
        return await super().is_whole()

    def process(self, name: str) -> psutil.Process:
        return self._started[name]

    def restart(self, name: str) -> None:
        flags = ["--config", self._path, *set_flags(self.sets), "--share-cores"]
        flags += ["--listen", self._listens[name]]
        for peer in PEERS[_kind(name)]:
            flags += [f"--{peer}", self.links[name, peer].address]
        if name in self.workers:
            flags += ["--advertise", self.links["router", name].address]
            flags += ["--index", str(self.workers.index(name))]
        self._spawn(name, "serve", _kind(name), *flags)

    def _address(self, name: str) -> str:
        return self._listens[name]


def _kind(name: str) -> str:
    return name.partition("-")[0]
