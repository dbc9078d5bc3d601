"""What keeps the router's and the ledger's work small when there are many workers."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

from rollmesh.rpc.channels import staleness_stub
from rollmesh.tasks import Watched
from rollmesh.v1 import router_pb2, staleness_pb2
from tests.support.fleet import start_fleet, start_ledger
from tests.support.requests import refused


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


async def test_a_paced_registration_acts_at_once_and_ends_when_its_worker_leaves(
    stack, monkeypatch
):
    fleet = await start_fleet(stack, 1)
    monkeypatch.setattr("rollmesh_router.fleet._REGISTRATIONS_PER_S", 0.01)
    (worker,) = await fleet.client.workers()
    asked = router_pb2.RegisterRequest(run_id="run", address=worker.address, version=7)
    waiting = fleet.stub.Register(asked, timeout=20)
    while (await fleet.client.workers())[0].version != 7:
        await asyncio.sleep(0.01)
    assert not waiting.done()
    await fleet.servers[0].report_unhealthy()
    await waiting


async def test_watchers_are_woken_by_a_new_version_or_a_stop_and_by_nothing_else(
    stack, tmp_path, monkeypatch
):
    announced, announce = [], Watched.set

    def note(watched, value):
        if isinstance(value, staleness_pb2.RunState):
            announced.append(value.weights.digest)
        announce(watched, value)

    monkeypatch.setattr(Watched, "set", note)
    server, ledger = await start_ledger(stack, tmp_path)
    stub = staleness_stub(await stack.enter_async_context(server.connect(server.address)))
    watch = stub.WatchVersion(staleness_pb2.WatchVersionRequest())
    await watch.read()
    grant = await stub.Acquire(staleness_pb2.AcquireRequest(run_id="run", request_id="a", count=1))
    assert grant.tokens and announced == []
    await stub.Publish(
        staleness_pb2.PublishRequest(run_id="run", epoch=ledger.run.epoch, weights={"digest": "e"})
    )
    assert (await watch.read()).run.weights.digest == "e" and announced == ["e"]
    server.stopping.set()
    with refused("UNAVAILABLE", "is stopping"):
        await watch.read()


def test_a_service_lifts_a_low_limit_on_open_files():
    script = """
import resource
from rollmesh_cli.process_setup import allow_many_connections
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
allow_many_connections()
print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1000, 1000)\n"
