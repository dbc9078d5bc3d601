"""A trainer's weight publisher and eight workers' updaters, over real gRPC in one process."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest
import torch

from rollmesh import Credentials
from rollmesh.rpc.channels import weights_stub
from rollmesh.rpc.server import Server
from rollmesh.utils.aio import Observable, cancel
from rollmesh.v1 import RunState, weights_pb2
from rollmesh.v1.weights_pb2_grpc import add_WeightsServiceServicer_to_server
from rollmesh.weights.manifest import total_bytes, verify
from rollmesh.weights.stream import SnapshotSender
from rollmesh_rollout.metrics import WorkerMetrics
from rollmesh_rollout.weight_sync.staging import RelayServicer, StagingBuffer
from rollmesh_rollout.weight_sync.transports import GrpcTransport, SharedMemoryTransport
from rollmesh_rollout.weight_sync.updater import WeightUpdater
from rollmesh_trainer.weight_sync.broadcaster import WeightBroadcaster
from rollmesh_trainer.weight_sync.publisher import WeightPublisher
from rollmesh_trainer.weight_sync.servicer import WeightsServicer
from tests.support.engines import running_engine
from tests.support.training import trainer


class Fleet:
    def __init__(self, stack, job, tiny):
        self._stack, self._folder = stack, tiny.folder("llama")
        # Every buffer is then on the disk.
        self._config = job.load("weights.bucket_mb=0.01")
        self.backend, worker_group = trainer(self._folder, self._config)
        self._worker_group = worker_group
        self.size = total_bytes(worker_group.manifest())
        self.run = Observable(RunState(run_id="run"))
        self.workers = []

    async def serve(self, make_servicer):
        server = Server("127.0.0.1:0", Credentials())
        add_WeightsServiceServicer_to_server(make_servicer(server.registry), server.grpc)
        await self._stack.enter_async_context(server.serving(weights_pb2.DESCRIPTOR))
        return server

    async def start(self, workers=8):
        def make_servicer(registry):
            ranks, config, compute = self._worker_group, self._config, asyncio.to_thread
            self.publisher = WeightPublisher(ranks, config, compute, registry)
            broadcaster = WeightBroadcaster(config, ranks, self.publisher, compute)
            return WeightsServicer(self.publisher, broadcaster, "run")

        self.trainer = await self.serve(make_servicer)
        for _ in range(workers):
            await self.add_worker()

    async def add_worker(self, *first_transports):
        rig = await self._stack.enter_async_context(running_engine(self._folder))
        staging = StagingBuffer(rig.engine, self._config.weights)
        rig.server = await self.serve(lambda registry: RelayServicer(staging, self.run, registry))
        channel = await self._stack.enter_async_context(rig.server.connect(self.trainer.address))
        stub = weights_stub(channel)
        transports = [
            *(make(staging) for make in first_transports),
            GrpcTransport(staging, stub, rig.server.connect, lambda w: w == self.run.value.weights),
        ]
        metrics = WorkerMetrics(rig.server.registry)
        updater = WeightUpdater(
            rig.engine, self.run, stub, transports, metrics, relay_address=rig.server.address
        )
        self._stack.push_async_callback(cancel, asyncio.create_task(updater.run()))
        self.workers.append(rig)
        return staging

    @torch.no_grad()
    def change(self, share):
        for parameter in self.backend.parameters.values():
            parameter.add_(torch.rand_like(parameter) < share, alpha=0.01)

    async def publish(self):
        """Returns the copies that the trainer sent, once every engine has the exact weights."""
        before = self.sent(self.trainer)
        weights = await self.publisher.take_snapshot(self.run.value.weights.version + 1)
        self.run.set(RunState(run_id="run", weights=weights))
        await self.caught_up()
        return (self.sent(self.trainer) - before) / self.size

    async def caught_up(self):
        for rig in self.workers:
            async with asyncio.timeout(20):
                await rig.engine.serving.until(self.run.value.weights.__eq__)
            for name, parameter in self.backend.parameters.items():
                assert torch.equal(rig.parameter(name), parameter)

    def sent(self, server):
        return server.registry.get_sample_value("rollmesh_weight_sent_bytes_total")


@pytest.fixture
async def fleet(job, tiny):
    async with AsyncExitStack() as stack:
        fleet = Fleet(stack, job, tiny)
        await fleet.start()
        fleet.change(1)
        assert await fleet.publish() == pytest.approx(2, rel=0.01)
        yield fleet


async def test_the_trainer_sends_two_copies_of_a_delta_or_of_the_whole(fleet):
    relayed = sum(fleet.sent(rig.server) for rig in fleet.workers)
    assert relayed == pytest.approx(6 * fleet.size, rel=0.01)
    fleet.change(0.01)
    assert 0 < await fleet.publish() < 2 * 0.05
    assert sum(fleet.sent(rig.server) for rig in fleet.workers) - relayed < 6 * 0.05 * fleet.size

    # A late worker has no base, and a version that changed all over has no delta.
    before = fleet.sent(fleet.trainer)
    await fleet.add_worker()
    await fleet.caught_up()
    assert fleet.sent(fleet.trainer) == before
    fleet.change(1)
    assert await fleet.publish() == pytest.approx(2, rel=0.01)


async def test_a_borrowed_version_stays_whole_however_far_the_trainer_goes(fleet, monkeypatch):
    staging = await fleet.add_worker(SharedMemoryTransport)
    staging.is_relay = True
    await fleet.caught_up()
    held = staging.snapshot.value
    assert held.buffer.is_borrowed
    for version in (2, 3, 4):
        fleet.change(1)
        await fleet.publisher.take_snapshot(version)
    verify(held.manifest, held.buffer)

    # Out of the trainer's reach, it has no bytes of its own for a delta to change.
    await fleet.publish()
    monkeypatch.setattr(os, "readlink", lambda path: "elsewhere")
    fleet.change(0.01)
    await fleet.publish()
    assert not staging.snapshot.value.buffer.is_borrowed


async def test_one_buffer_does_until_a_worker_needs_it_for_longer(job, tiny):
    async with AsyncExitStack() as stack:
        fleet = Fleet(stack, job, tiny)
        await fleet.start(workers=0)
        stagings = [await fleet.add_worker(SharedMemoryTransport) for _ in range(2)]
        for _ in range(3):
            fleet.change(1)
            assert await fleet.publish() == 0
            for staging in stagings:
                async with asyncio.timeout(20):
                    await staging.snapshot.until(lambda held: held is None)
        assert len(fleet.publisher.buffers) == 1

        # A worker of another host is sent to one that has given the buffer back.
        await fleet.add_worker()
        await fleet.caught_up()
        assert fleet.sent(fleet.trainer) == pytest.approx(fleet.size, rel=0.01)
        fleet.change(0.01)
        await fleet.publish()
        assert len(fleet.publisher.buffers) == 2
        assert any(staging.is_relay and staging.snapshot.value for staging in stagings)


async def test_workers_whose_relay_is_dead_fall_back_on_the_trainer(fleet):
    for rig in fleet.workers:
        await rig.server.grpc.stop(0)
    fleet.change(0.01)
    assert 4 * 0.01 < await fleet.publish() < 8 * 0.05


@pytest.mark.parametrize("share", [0.01, 1])
async def test_a_corrupt_message_reaches_no_engine(fleet, monkeypatch, share):
    stream, spoiled = SnapshotSender.stream, []

    async def spoil_the_first_streams(self, snapshot, request):
        async for message in stream(self, snapshot, request):
            if len(spoiled) < 4:
                spoiled.append(field := "delta" if message.delta else "chunk")
                data = bytearray(getattr(message, field))
                data[-9] ^= 1
                setattr(message, field, bytes(data))
            yield message

    monkeypatch.setattr(SnapshotSender, "stream", spoil_the_first_streams)
    fleet.change(share)
    await fleet.publish()
    assert spoiled[0] == ("chunk" if share == 1 else "delta")
