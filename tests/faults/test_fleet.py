"""The router and its workers, when one of them is busy, frozen, stuck or killed."""

import asyncio
import os
import signal
import sys
import time

import psutil
import pytest

from tests.support.jobs import settings, wait_until
from tests.support.requests import refused, request

# A peer that is silent is given up after two of these.
KEEPALIVE_MS = 2000
ENGINE_TIMEOUT_S = 8
WITH_AN_ENDLESS_STEP = """
import threading
from rollmesh_cli.main import main
from rollmesh_rollout.engines.torch.scheduler import Scheduler

Scheduler.step = lambda *_: threading.Event().wait()
main()
"""


@pytest.fixture(scope="module")
def job(new_job):
    with new_job() as job:
        (site := job.folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(
            f"import rollmesh.limits\nrollmesh.limits.KEEPALIVE_MS = {KEEPALIVE_MS}\n"
        )
        job.add_to_python_path(site)
        flags = settings(
            *("reward.function=rewards.py:gated", f"reward.kwargs.folder={job.folder}"),
            *("reward.mode=group", "rollout.workers=2"),
            f"rollout.engine_timeout_s={ENGINE_TIMEOUT_S}",
        )
        job.start("up", *flags)
        yield job


def entered(job):
    """The ids of the reward processes that have begun a call."""
    return [int(path.name.split("-")[-1]) for path in job.folder.glob("entered-*")]


async def fleet_of(client, size):
    """The workers' addresses, once there are that many."""
    async with asyncio.timeout(60):
        while len(workers := await client.workers()) != size:
            await asyncio.sleep(0.1)
    return {worker.address for worker in workers}


async def test_the_router_passes_cancellation_on_and_retries_on_another_worker(job):
    gated = request(
        reward={
            "function": "rewards.py:gated",
            "mode": "REWARD_MODE_GROUP",
            "kwargs_json": f'{{"folder": "{job.folder}"}}',
        }
    )

    async def reward_process():
        (pid,) = await asyncio.to_thread(wait_until, lambda: entered(job))
        next(job.folder.glob("entered-*")).unlink()
        return psutil.Process(pid)

    def worker_of(process):
        _keeper, worker, *_ = process.parents()
        return worker

    async def read_stream():
        return [event async for event in client.generate_stream(gated)]

    async with job.client() as client:
        for start in (lambda: client.generate(gated), read_stream):
            call = asyncio.create_task(start())
            process = await reward_process()
            call.cancel()
            await asyncio.to_thread(
                wait_until, lambda process=process: not process.is_running(), 10
            )
        with refused("DEADLINE_EXCEEDED", ""):
            await client.generate(gated, timeout_s=2)
        next(job.folder.glob("entered-*")).unlink()

        # One busy worker each: the second request goes to the idle one.
        unary = asyncio.create_task(client.generate(gated))
        survivor = worker_of(await reward_process())
        stream = asyncio.create_task(read_stream())
        victim = worker_of(await reward_process())
        assert [worker.groups_in_flight for worker in await client.workers()] == [1, 1]
        lost = asyncio.create_task(client.generate(request()))
        victim.kill()
        assert worker_of(await reward_process()) == survivor
        (job.folder / "open").touch()

        events = await stream
        assert [event.restarted for event in events].count(True) == 1
        assert events[-1].result.worker == (await unary).worker == (await lost).worker
        # The supervisor replaces the worker that was killed.
        assert survivor.is_running() and await fleet_of(client, 2)


async def test_a_busy_worker_stays_in_the_fleet_and_a_frozen_or_stuck_one_leaves(job):
    frozen, healthy = (job.services()[name] for name in ("rollout-0", "rollout-1"))
    (busy,) = job.free_addresses(1)
    stuck = job.spawn(
        *("serve", "rollout", "--config", job.run_dir / "run.json", "--listen", busy),
        program=(sys.executable, "-c", WITH_AN_ENDLESS_STEP),
    )

    async with job.client() as client:
        await fleet_of(client, 3)
        os.kill(frozen["pid"], signal.SIGSTOP)
        started = time.monotonic()
        replies = asyncio.gather(*(client.generate(request(), timeout_s=90) for _ in range(3)))
        # Its step has now lasted as long as it takes to give up on a peer that is silent.
        assert await fleet_of(client, 2) == {healthy["address"], busy}
        assert await fleet_of(client, 1) == {healthy["address"]}
        assert time.monotonic() - started >= ENGINE_TIMEOUT_S
        assert [reply.worker for reply in await replies] == [healthy["address"]] * 3
        assert "sampled nothing within rollout.engine_timeout_s" in job.finish(stuck, status=1)

        os.kill(frozen["pid"], signal.SIGCONT)
        assert await fleet_of(client, 2) == {healthy["address"], frozen["address"]}
