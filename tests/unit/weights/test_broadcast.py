"""The trainer's broadcast, over real gRPC and gloo, to receivers that can be made to fail."""

import asyncio
import hashlib
import threading
from contextlib import AsyncExitStack
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rollmesh import Credentials
from rollmesh.errors import Unavailable
from rollmesh.models.tensors import describe, shapes_of
from rollmesh.rpc.channels import weights_stub
from rollmesh.rpc.server import Server
from rollmesh.utils.aio import Observable, cancel, gather_or_cancel, to_daemon_thread
from rollmesh.v1 import RunState, WeightsId, weights_pb2
from rollmesh.v1.weights_pb2_grpc import add_WeightsServiceServicer_to_server
from rollmesh.weights.broadcast import plan_rounds, round_bytes
from rollmesh.weights.manifest import parts
from rollmesh_rollout.engines.server.errors import ServerFailed
from rollmesh_rollout.metrics import WorkerMetrics
from rollmesh_rollout.weight_sync.staging import StagingBuffer
from rollmesh_rollout.weight_sync.transports import BroadcastTransport, SharedMemoryTransport
from rollmesh_rollout.weight_sync.updater import WeightUpdater
from rollmesh_trainer.checkpoint.shards import TensorShard
from rollmesh_trainer.distributed.comm import Ranks
from rollmesh_trainer.distributed.rank_info import RankInfo
from rollmesh_trainer.watchdog import ComputeThread
from rollmesh_trainer.weight_sync import broadcaster as broadcaster_module
from rollmesh_trainer.weight_sync.broadcaster import WeightBroadcaster
from rollmesh_trainer.weight_sync.checksum import add_checksums
from rollmesh_trainer.weight_sync.publisher import WeightPublisher
from rollmesh_trainer.weight_sync.servicer import WeightsServicer
from tests.support.training import trainer


class Receiver:
    """An engine of one rank, which keeps a version's bytes. `dies` says where it fails next."""

    def __init__(self, shapes, devices):
        self.shapes, self.devices = shapes, devices
        self.serving = Observable(WeightsId())
        self.bytes, self.dies, self.joins, self.restarts = b"", [], 0, 0
        self._group_id, self._group = "", None

    @property
    def digest(self):
        return self.serving.value.digest

    async def describe_devices(self):
        return weights_pb2.Devices(**self.devices)

    async def load_weights(self, weights, manifest, buffer):
        self.bytes = b"".join(bytes(data) for _, data in parts(manifest, buffer))
        self.serving.set(weights)

    async def receive_weights(self, weights, sender):
        offer = await sender.invite("", 1, self._group_id)
        if offer.invitation.group != self._group_id:
            self._group = await to_daemon_thread(lambda: join(offer.invitation))
            self._group_id, self.joins = offer.invitation.group, self.joins + 1
        try:
            self._may_die("before")
            await sender.begin()
            self.bytes, _ = await gather_or_cancel(self._receive(offer), sender.send())
        except (ServerFailed, RuntimeError) as failure:
            self._group_id, self._group, self.restarts = "", None, self.restarts + 1
            self.serving.set(WeightsId())
            raise Unavailable(str(failure)) from None
        self.serving.set(weights)

    async def _receive(self, offer):
        received = b""
        for indices in plan_rounds(offer.manifest, offer.bucket_bytes):
            bucket = torch.empty(round_bytes(offer.manifest, indices), dtype=torch.uint8)
            await to_daemon_thread(self._group.broadcast(bucket, 0).wait)
            received += bucket.numpy().tobytes()
            self._may_die("midway")
        return received

    def _may_die(self, place):
        if self.dies[:1] == [place]:
            raise ServerFailed(f"it died {self.dies.pop(0)}")


def join(invitation):
    store = dist.TCPStore(invitation.host, invitation.port, invitation.world_size)
    for prefix in ("rollmesh", "rollmesh/", "cpu/"):
        store = dist.PrefixStore(prefix, store)
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=2)
    return gloo(store, invitation.first_rank, invitation.world_size, options)


class Mesh:
    """A trainer of one rank, and the updaters of its workers."""

    def __init__(self, stack, job, tiny):
        self._stack = stack
        self.config = job.load("rollout.engine=sglang", "weights.bucket_mb=0.03")
        self.backend, self.ranks = trainer(tiny.folder("llama"), self.config)
        self.server = Server("127.0.0.1:0", Credentials())
        self.compute = ComputeThread(lambda: self.ranks.progress, 60)
        self.publisher = WeightPublisher(
            self.ranks, self.config, self.compute, self.server.registry
        )
        self.broadcaster = WeightBroadcaster(self.config, self.ranks, self.publisher, self.compute)
        self.run = Observable(RunState(run_id="run"))
        self.receivers = []

    async def start(self):
        servicer = WeightsServicer(self.publisher, self.broadcaster, "run")
        add_WeightsServiceServicer_to_server(servicer, self.server.grpc)
        await self._stack.enter_async_context(self.server.serving(weights_pb2.DESCRIPTOR))
        channel = await self._stack.enter_async_context(self.server.connect(self.server.address))
        self._stub = weights_stub(channel)
        self._stack.push_async_callback(cancel, asyncio.create_task(self.broadcaster.run()))
        await self.step()

    def add_worker(self, host="127.0.0.1", **devices):
        """Nothing connects to a worker's address."""
        engine = Receiver(shapes_of(self.backend.parameters), {"library": "gloo"} | devices)
        self.receivers.append(engine)
        updater = WeightUpdater(
            *(engine, self.run, self._stub),
            [SharedMemoryTransport(StagingBuffer(engine, self.config.weights))],
            WorkerMetrics(type(self.server.registry)()),
            relay_address="",
            broadcast=BroadcastTransport(engine, self._stub, f"{host}:{len(self.receivers)}"),
        )
        engine.updating = asyncio.create_task(updater.run())
        self._stack.push_async_callback(cancel, engine.updating)
        return engine

    async def step(self):
        """As the training loop does."""

        def update():
            self.backend.zero_gradient()
            for parameter in self.backend.parameters.values():
                parameter.grad.normal_()
            self.ranks.update(0.01)

        await self.compute(update)
        weights = await self.publisher.take_snapshot(self.run.value.weights.version + 1)
        self.run.set(RunState(run_id="run", weights=weights))
        await self.broadcaster.deliver()

    async def caught_up(self, *receivers):
        tensors = (tensor.detach() for _, tensor in sorted(self.backend.parameters.items()))
        expected = b"".join(tensor.numpy().tobytes() for tensor in tensors)
        for engine in receivers or self.receivers:
            async with asyncio.timeout(20):
                await engine.serving.until(self.run.value.weights.__eq__)
            assert engine.bytes == expected

    def copies_sent(self):
        sent = self.server.registry.get_sample_value("rollmesh_weight_sent_bytes_total")
        return sent / len(self.receivers[0].bytes)


@pytest.fixture
async def mesh(job, tiny):
    async with AsyncExitStack() as stack:
        mesh = Mesh(stack, job, tiny)
        await mesh.start()
        for _ in range(2):
            mesh.add_worker()
            await mesh.caught_up()
        yield mesh


async def test_a_version_is_sent_once_and_before_the_next_gradient_but_never_beside_one(mesh):
    for _ in range(3):
        await mesh.step()
        may_end = threading.Event()
        gradient = asyncio.ensure_future(mesh.compute(lambda event=may_end: event.wait(20)))
        await mesh.caught_up()
        may_end.set()
        assert await gradient
    # Each came alone at first.
    assert mesh.copies_sent() == 2 + 3
    assert [engine.joins for engine in mesh.receivers] == [2, 2]
    assert not mesh.publisher.buffers

    may_end.clear()
    gradient = asyncio.ensure_future(mesh.compute(lambda: may_end.wait(20)))
    late = mesh.add_worker()
    await asyncio.sleep(0.3)
    assert not late.joins
    may_end.set()
    await gradient
    await mesh.caught_up()


@pytest.mark.parametrize(("where", "restarts"), [("before", 0), ("midway", 1)])
async def test_a_receiver_that_dies_costs_the_others_their_weights_only_midway(
    mesh, where, restarts
):
    victim, other = mesh.receivers
    victim.dies = [where]
    await mesh.step()
    await mesh.caught_up()
    assert (victim.restarts, other.restarts) == (1, restarts)
    await mesh.step()
    await mesh.caught_up()


async def test_a_worker_that_no_longer_asks_is_left_out(mesh, monkeypatch):
    monkeypatch.setattr(broadcaster_module, "_ASKING_S", 0.3)
    gone, other = mesh.receivers
    await cancel(gone.updating)
    await mesh.step()
    await mesh.caught_up(other)
    monkeypatch.setattr(broadcaster_module, "_ASKING_S", 1000)
    async with asyncio.timeout(20):
        await mesh.step()
    await mesh.caught_up(other)


@pytest.mark.parametrize(
    ("worker", "reason"),
    [
        ({"library": "NCCL 2.28.9"}, "the trainer has gloo and the server has NCCL 2.28.9"),
        ({"library": ""}, "NCCL is unknown"),
        ({"host": "0.0.0.0"}, "not on loopback"),
        ({"gpus": ["the trainer's"]}, "shares a GPU"),
        ({}, "failed 2 times"),
    ],
)
async def test_a_worker_that_cannot_be_sent_a_broadcast_says_why_once_and_takes_a_copy(
    mesh, caplog, worker, reason
):
    mesh.broadcaster._devices.gpus.append("the trainer's")
    mesh.add_worker(**worker).dies = ["before"] * 9
    for _ in range(3):
        await mesh.caught_up()
        await mesh.step()
    await mesh.caught_up()
    (warning,) = [message for message in caplog.messages if "through the host" in message]
    assert reason in warning


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_is_the_keyed_sum_however_a_tensor_is_split(job, dtype):
    def checksum(*shards):
        manifest = describe({"w": (6, 5)}, dtype)
        add_checksums(manifest, list(shards), Ranks(RankInfo(), job.load().trainer), dtype)
        return manifest.tensors[0].checksum

    def keys(name, count):
        return (np.frombuffer(hashlib.shake_128(name).digest(8 * count), "<u8") | 1).tolist()

    values = torch.randn(6, 5)
    bits = values.to(dtype).view({4: torch.int32, 2: torch.int16}[dtype.itemsize]).tolist()
    rows, columns = keys(b"rows", 6), keys(b"columns", 5)
    expected = sum(bits[r][c] * rows[r] * columns[c] for r in range(6) for c in range(5))
    whole = checksum(TensorShard("w", 0, 0, values))
    assert int(whole, 16) == expected % 2**64
    assert whole == checksum(
        TensorShard("w", 0, 0, values[:2]),
        TensorShard("w", 2, 0, values[2:, :3]),
        TensorShard("w", 2, 3, values[2:, 3:]),
        TensorShard("w", 0, 0, values, is_replica=True),
    )
    assert whole != checksum(TensorShard("w", 0, 0, values.flip(0)))
