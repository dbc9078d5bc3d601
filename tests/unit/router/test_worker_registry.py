"""What keeps the router's and the ledger's work small when there are many workers."""

import asyncio
import gc
import subprocess
import sys
import threading
import tracemalloc
from contextlib import AsyncExitStack

import grpc
import pytest

from rollmesh.rpc.batching import Batcher
from rollmesh.rpc.channels import router_stub, staleness_stub
from rollmesh.utils.aio import Observable
from rollmesh.v1 import router_pb2, staleness_pb2
from rollmesh_router import service as router_service
from rollmesh_staleness.ledger.types import State
from rollmesh_staleness.storage.sqlite import LedgerStore
from rollmesh_trainer.staleness_client import StalenessClient
from tests.support.fleet import start, start_fleet, start_ledger
from tests.support.requests import refused, request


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


async def test_gathering_ends_even_if_no_caller_waits_for_all_of_it(stack, monkeypatch):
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


async def test_a_refused_request_is_freed_without_the_collector(stack):
    fleet, too_long = await start_fleet(stack, 1), request()
    too_long.capacity_token = "x" * 2**20
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(10):
            with pytest.raises(grpc.aio.AioRpcError, match="INVALID_ARGUMENT"):
                await fleet.stub.Generate(too_long)
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept_bytes < 4 * 2**20


async def test_what_is_asked_during_a_call_shares_the_next_even_if_its_sender_is_cancelled():
    sent, may_answer = Observable([]), asyncio.Semaphore(0)

    async def send(items):
        sent.set([*sent.value, "".join(items)])
        await may_answer.acquire()
        if "x" in items:
            raise LookupError
        return [item.upper() for item in items]

    batcher = Batcher(send)
    a, b, c, d = (asyncio.create_task(batcher.ask(item)) for item in "abcd")
    await asyncio.sleep(0)
    may_answer.release()
    await sent.until(lambda calls: len(calls) == 2)
    b.cancel()
    await sent.until(lambda calls: len(calls) == 3)
    failing = asyncio.gather(*map(batcher.ask, "xy"), return_exceptions=True)
    await asyncio.sleep(0)
    for _ in range(2):
        may_answer.release()
    assert await asyncio.gather(a, c, d) == ["A", "C", "D"]
    assert [type(error) for error in await failing] == [LookupError] * 2
    assert sent.value == ["a", "bcd", "cd", "xy"]


async def linked(stack, tmp_path, count):
    server, ledger = await start_ledger(stack, tmp_path, count)
    channel = await stack.enter_async_context(server.connect(server.address))
    stub = staleness_stub(channel)
    asked = staleness_pb2.AcquireRequest(run_id="run", request_id="a", count=count)
    ids = [token.id for token in (await stub.Acquire(asked)).tokens]
    return (
        server,
        ledger,
        stub,
        await StalenessClient.take_over(channel, "run", asyncio.Event()),
        ids,
    )


async def test_the_trainers_groups_share_calls_and_an_unknown_one_fails_alone(stack, tmp_path):
    server, ledger, stub, link, ids = await linked(stack, tmp_path, 4)
    asked = staleness_pb2.CommitTokensRequest(run_id="run", epoch=ledger.run.epoch, ids=[*ids, "?"])
    with refused("NOT_FOUND", "never granted"):
        await stub.CommitTokens(asked)
    assert ledger.counts[State.LEASED] == 4

    *checks, error = await asyncio.gather(*map(link.check, [*ids, "?"]), return_exceptions=True)
    assert [check.token.id for check in checks] == ids
    assert error.code() == grpc.StatusCode.NOT_FOUND
    assert [token.id for token in await asyncio.gather(*map(link.commit, ids))] == ids
    checks = await asyncio.gather(*map(link.check, ids))
    assert {check.token.state for check in checks} == {staleness_pb2.TOKEN_STATE_COMMITTED}
    for method in ("Commit", "CommitTokens", "CheckTokens"):
        labels = {"method": f"StalenessService/{method}", "code": "OK"}
        assert server.registry.get_sample_value("rollmesh_rpc_calls_total", labels) == 1


async def test_a_check_passes_a_commit_under_way_but_never_tells_of_it(
    stack, tmp_path, monkeypatch
):
    _, ledger, stub, link, (written, other) = await linked(stack, tmp_path, 2)
    may_commit, commit = threading.Event(), LedgerStore.commit
    stack.callback(may_commit.set)
    monkeypatch.setattr(LedgerStore, "commit", lambda store: may_commit.wait() and commit(store))
    committing = asyncio.create_task(link.commit(written))
    while not ledger.counts[State.COMMITTED]:
        await asyncio.sleep(0.01)
    early = stub.CheckToken(staleness_pb2.CheckTokenRequest(run_id="run", capacity_token=written))
    for _ in range(3):
        assert (await link.check(other)).token.state == staleness_pb2.TOKEN_STATE_LEASED
    assert not (early.done() or committing.done())
    may_commit.set()
    assert (await early).token == await committing


async def test_watchers_are_woken_by_a_new_version_or_a_stop_and_by_nothing_else(
    stack, tmp_path, monkeypatch
):
    announced, announce = [], Observable.set

    def note(watched, value):
        if isinstance(value, staleness_pb2.RunState):
            announced.append(value.weights.digest)
        announce(watched, value)

    monkeypatch.setattr(Observable, "set", note)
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
from rollmesh_cli.runtime.setup import allow_many_connections
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
allow_many_connections()
print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(1000, 1000)\n"
