"""Hangs, shutdown, and runs that cannot go on."""

import asyncio
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from safetensors.torch import load_file, save_file

from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.run_metadata import RunMetadata, write_record
from rollmesh.utils.aio import race
from rollmesh_cli.launcher.child import Child
from rollmesh_cli.launcher.supervisor import Supervisor
from tests.support.jobs import refusing_proxy, settings, wait_until, write_rows
from tests.support.requests import refused, request

GROUP = "reward.mode=group"
WITH_AN_ENDLESS_STEP = """
import threading
from rollmesh_cli.main import main
from rollmesh_rollout.engines.torch.scheduler import Scheduler

Scheduler.step = lambda *_: threading.Event().wait()
main()
"""


def in_folder(job, name):
    return settings(
        f"reward.function=rewards.py:{name}", GROUP, f"reward.kwargs.folder={job.folder}"
    )


def entered(job):
    """The ids of the reward processes that have begun a call."""
    return [int(path.name.split("-")[-1]) for path in job.folder.glob("entered-*")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stuck_reward_and_its_child_do_not_outlive_the_launcher(job, number):
    launcher = job.start("train", *in_folder(job, "spin_with_child"))
    wait_until(lambda: entered(job))
    assert "sleep" in [process.name() for process in job.processes()]
    launcher.send_signal(number)
    assert launcher.wait(30) == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not job.processes(), seconds=10)


def test_a_start_that_fails_half_way_names_the_cause_and_leaves_no_process(job, tiny):
    model = shutil.copytree(tiny.folder("llama"), job.folder / "model")
    tensors = load_file(model / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, job.folder / "partial", {"format": "pt"})
    (job.folder / "partial").replace(model / "model.safetensors")

    assert "such as model.norm.weight" in job.train(*settings("model.name=model"), status=2)
    assert not job.processes()
    # Nothing was trained, so the mended job may use the same folder. It must ignore the proxy.
    with refusing_proxy() as variables:
        job.env |= variables
        job.train()
    job.assert_each_once(steps=4, every=2)


async def start_supervisor(job, monkeypatch, tell):
    folder, record = RunDir(job.run_dir), RunMetadata(run_id="id", config=job.load())
    write_record(folder.record, record)
    monkeypatch.setattr(os, "environ", job.env)
    supervisor = Supervisor(record, folder, tell, with_driver=True)
    await supervisor.start()
    return supervisor


async def test_one_failing_clean_up_skips_no_other(job, monkeypatch):
    stop = Child.stop

    async def stop_or_fail(child, patience_s):
        await stop(child, patience_s)
        if child.name in ("driver", "staleness"):
            raise OSError(f"no clean-up for {child.name}")

    monkeypatch.setattr(Child, "stop", stop_or_fail)
    supervisor = await start_supervisor(job, monkeypatch, print)
    assert len(job.processes()) >= 5
    with pytest.raises(OSError, match="no clean-up"):
        await supervisor.stop(hurry=asyncio.Event())
    wait_until(lambda: not job.processes(), seconds=5)


async def test_a_service_that_stays_frozen_is_killed_and_started_again(job, monkeypatch):
    monkeypatch.setattr("rollmesh_cli.launcher.supervisor.FROZEN_LIMIT_S", 1)
    told, hurry = asyncio.Queue(), asyncio.Event()
    supervisor = await start_supervisor(job, monkeypatch, told.put_nowait)
    (router,) = [process for process in job.processes() if "router" in process.cmdline()]
    router.suspend()
    news = await race(told.get(), supervisor.kill_frozen(), supervisor.keep_running())
    hurry.set()
    await supervisor.stop(hurry)
    assert news.startswith("router was killed by signal 9") and news.endswith("starting it again")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["reward.function=rewards.py:broken", "reward.on_error=fail"], "train.jsonl, line"),
        (["reward.function=rewards.py:constant", "algorithm.drop_flat_groups=true"], "was 0.5"),
        (
            ["eval.heldout.reward={function='rewards.py:broken',on_error='fail'}"],
            "evaluation heldout",
        ),
    ],
)
def test_a_run_that_cannot_make_progress_stops_with_the_cause(job, changes, cause):
    # The launcher looks four times a second, so a warning needs a run that lasts.
    limit = 200 if cause == "was 0.5" else 10
    output = job.train(*settings(f"staleness.max_fruitless_groups={limit}", *changes), status=1)
    *earlier, last = output.splitlines()
    assert cause in last
    if limit == 200:
        assert "200 groups in a row" in last
        assert any("warning" in line and "nothing to train on" in line for line in earlier)
    assert cause in job.command("status", job.run_dir).partition(", failed: ")[2]
    assert not job.processes()


def test_a_group_that_never_returns_is_named_tried_again_and_abandoned(job):
    launcher = job.start(
        "train",
        *settings("reward.function=rewards.py:slow_on_label", GROUP, "reward.timeout_s=600"),
        *settings("reward.kwargs={label='1',seconds=600}", "data.shuffle=false"),
        *settings("staleness.group_timeout_s=6", "staleness.max_attempts=2"),
        *settings("staleness.lease_s=4", "staleness.max_staleness=1"),
    )
    wait_until(lambda: "a straggler, slot 1" in job.command("status", job.run_dir))
    job.finish(launcher)
    story = [line["message"] for line in job.log("staleness") if line.get("slot") == 1]
    assert story.count("leased") == 2 and "slot 1 is abandoned" in story
    assert job.trained_slots() == [0, *range(2, 9)]


def test_a_job_that_never_trained_can_be_mended_and_silent_rewards_draw_warnings(job):
    broken = settings("reward.function=rewards.py:broken", "staleness.max_fruitless_groups=4")
    assert "no such column" in job.train(*broken, status=1).splitlines()[-1]
    (job.folder / "silent.py").write_text("def score(sample): ...")
    write_rows(job.folder / "test.jsonl", [{"prompt": p, "label": ""} for p in ("a", "a" * 999)])
    output = job.train(
        *settings("reward.function=silent.py:score", "run.steps=1"),
        *settings("eval.heldout.reward={function='rewards.py:broken',on_error='zero'}"),
    )
    assert "does the reward function return its score?" in output
    assert "on 1 of those samples, reward rewards.py:broken failed: KeyError" in output
    assert "heldout has 1 rows, 1 more dropped as too long" in output
    assert [line["reward_errors"] for line in job.evals()] == [1, 1]


async def test_the_router_passes_cancellation_on_and_retries_on_another_worker(job):
    job.start("up", *in_folder(job, "gated"), *settings("rollout.workers=2"))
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


async def test_a_busy_worker_stays_in_the_fleet_and_a_frozen_or_stuck_one_leaves(job):
    job.start("up", *settings("rollout.workers=2", "rollout.engine_timeout_s=28"))
    frozen, healthy = (job.services()[name] for name in ("rollout-0", "rollout-1"))
    (busy,) = job.free_addresses(1)
    stuck = job.spawn(
        *("serve", "rollout", "--config", job.run_dir / "run.json", "--listen", busy),
        program=(sys.executable, "-c", WITH_AN_ENDLESS_STEP),
    )

    async def fleet_of(size):
        async with asyncio.timeout(60):
            while len(workers := await client.workers()) != size:
                await asyncio.sleep(0.1)
        return {worker.address for worker in workers}

    async with job.client() as client:
        await fleet_of(3)
        os.kill(frozen["pid"], signal.SIGSTOP)
        started = time.monotonic()
        replies = asyncio.gather(*(client.generate(request(), timeout_s=90) for _ in range(3)))
        # Its step has now lasted as long as it takes to give up on a peer that is silent.
        assert await fleet_of(2) == {healthy["address"], busy}
        assert await fleet_of(1) == {healthy["address"]}
        assert time.monotonic() - started >= 28
        assert [reply.worker for reply in await replies] == [healthy["address"]] * 3
        assert "sampled nothing within rollout.engine_timeout_s" in job.finish(stuck, status=1)

        os.kill(frozen["pid"], signal.SIGCONT)
        assert await fleet_of(2) == {healthy["address"], frozen["address"]}
