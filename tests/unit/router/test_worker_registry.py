"""Registration with the router: its pacing, and the wait for workers after a restart."""

import asyncio
from contextlib import AsyncExitStack

import grpc
import pytest

from rollmesh.rpc.channels import router_stub
from rollmesh.v1 import router_pb2
from rollmesh_router import service as router_service
from tests.support.fleet import start, start_fleet
from tests.support.requests import request


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


async def test_a_paced_registration_acts_at_once_and_ends_when_its_worker_leaves(
    stack, monkeypatch
):
    fleet = await start_fleet(stack, 1)
    monkeypatch.setattr("rollmesh_router.worker_registry._REGISTRATIONS_PER_S", 0.01)
    (worker,) = await fleet.client.workers()
    asked = router_pb2.RegisterRequest(run_id="run", address=worker.address, version=7)
    waiting = fleet.stub.Register(asked, timeout=20)
    while (await fleet.client.workers())[0].version != 7:
        await asyncio.sleep(0.01)
    assert not waiting.done()
    await fleet.servers[0].report_unhealthy()
    await waiting


@pytest.mark.parametrize("returning", [3, 1])
async def test_a_restarted_router_spreads_its_backlog_over_the_workers_that_return(
    stack, monkeypatch, returning
):
    monkeypatch.setattr(
        "rollmesh_router.worker_registry._RETURN_WAIT_S", 60 if returning == 3 else 0.05
    )
    fleet = await start_fleet(stack, 3)
    asked = [router_pb2.RegisterRequest(run_id="run", address=w.address) for w in fleet.servers]
    size = (await fleet.stub.Register(asked[0])).fleet_size
    assert size == 3

    router = await start(stack, router_service.serve, staleness=None, run_id="run")
    stub = router_stub(await stack.enter_async_context(router.connect(router.address)))
    calls = [stub.Generate(request()) for _ in range(6)]
    for registration in asked[:returning]:
        registration.fleet_size = size
    await stub.Register(asked[0])
    while not (await stub.ListWorkers(router_pb2.ListWorkersRequest())).workers:
        await asyncio.sleep(0.01)
    await asyncio.gather(*map(stub.Register, asked[1:returning]))
    for worker in fleet.workers[:returning]:
        await worker.started.until(lambda started: len(started) == 6 // returning)
    for worker in fleet.workers:
        worker.may_finish.set()
    await asyncio.gather(*calls)


async def test_the_wait_for_returning_workers_ends_even_if_no_caller_waits_for_all_of_it(
    stack, monkeypatch
):
    monkeypatch.setattr("rollmesh_router.worker_registry._RETURN_WAIT_S", 0.4)
    fleet = await start_fleet(stack, 1)
    address, worker = fleet.servers[0].address, fleet.workers[0]
    await fleet.stub.Register(
        router_pb2.RegisterRequest(run_id="run", address=address, fleet_size=9)
    )
    for _ in range(10):
        with pytest.raises(grpc.aio.AioRpcError, match="DEADLINE_EXCEEDED"):
            await fleet.stub.Generate(request(), timeout=0.2)
        if worker.started.value:
            break
    assert worker.started.value
