"""Signals, deaths and runs that cannot go on."""

import asyncio
import os
import shutil
import signal
import socket

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.jobs import settings, wait_until, write_rows
from tests.support.requests import refused, request

ENDLESS = settings("run.steps=100000", "eval.heldout.every=5")
GROUP = "reward.mode=group"


def in_folder(job, name):
    return settings(
        f"reward.function=rewards.py:{name}", GROUP, f"reward.kwargs.folder={job.folder}"
    )


def entered(job):
    """The ids of the reward processes that have begun a call."""
    return [int(path.name.split("-")[-1]) for path in job.folder.glob("entered-*")]


def assert_each_once(job, steps, every):
    assert [line["step"] for line in job.metrics()] == list(range(1, steps + 1))
    assert [line["step"] for line in job.timeline()] == list(range(1, steps + 1))
    assert len(job.samples()) == steps * 8
    assert job.trained_slots() == list(range(steps * 2))
    assert [line["step"] for line in job.evals()] == sorted({*range(0, steps, every), steps})
    assert len(job.samples("eval/heldout")) == 3 * len(job.evals())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_a_signal_stopped_resumes_with_each_step_once(job, number):
    lease = settings("staleness.lease_s=4")
    launcher = job.start("train", "--resume", *ENDLESS, *lease)
    wait_until(lambda: len(job.metrics()) >= 7)
    launcher.send_signal(number)
    job.finish(launcher, status=-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not job.processes(), seconds=10 if number == signal.SIGKILL else 0)

    before = job.metrics()
    checkpoints = [path.name for path in job.run_dir.glob("checkpoints/*")]
    if number != signal.SIGKILL:
        assert checkpoints == [f"step-{len(before)}"]
    steps = len(before) + 4
    job.train("--resume", *ENDLESS, *lease, *settings(f"run.steps={steps}"))
    assert job.metrics()[: len(before) - 1] == before[:-1]
    assert_each_once(job, steps, every=5)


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
    # Nothing was trained, so the mended job may use the same folder.
    job.train()


def test_a_proxy_that_refuses_everything_is_ignored(job):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            job.env |= {name: proxy, name.upper(): proxy}
        job.env |= {"no_proxy": "", "NO_PROXY": ""}
        job.train()
    assert_each_once(job, steps=4, every=2)


def test_each_service_is_restarted_and_the_weights_come_out_as_if_undisturbed(job):
    flags = [
        *settings("run.steps=30", "run.groups_per_step=1", "staleness.max_staleness=0"),
        *settings("staleness.lease_s=3", "trainer.checkpoint_every=7", "optimizer.lr=1e-3"),
        *("--unset", "eval"),
    ]
    job.train("--run-dir", "calm", *flags)
    (job.folder / "rewards.py").write_text(
        (job.folder / "rewards.py")
        .read_text()
        .replace("    share =", "    time.sleep(0.2)\n    share =")
    )

    launcher = job.start("train", *flags)
    for name in ("router", "staleness", "rollout-0", "trainer", "driver"):
        steps = len(job.metrics())
        wait_until(lambda steps=steps: len(job.metrics()) >= steps + 3)
        pid = job.services()[name]["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda name=name, pid=pid: job.services()[name]["pid"] != pid)
    assert job.finish(launcher).count("starting it again") == 5

    assert [line["step"] for line in job.metrics()] == list(range(1, 31))
    assert "replaying step" in (job.run_dir / "logs/trainer.log").read_text()
    calm = load_file(job.folder / "calm/final/model.safetensors")
    for name, tensor in load_file(job.run_dir / "final/model.safetensors").items():
        assert torch.equal(tensor, calm[name])


def test_a_finished_run_is_extended_only_on_request_and_only_as_the_same_job(job):
    job.train()
    before = job.metrics()
    assert "add --resume" in job.train(status=2)
    assert "may not change" in job.train("--resume", *settings("run.seed=1"), status=2)
    assert "4 steps are taken" in job.train("--resume", *settings("run.steps=2"), status=2)
    data = job.folder / "train.jsonl"
    data.write_text((rows := data.read_text()).replace("row 7", "row seven"))
    assert "rows of data.path have changed" in job.train("--resume", status=2)
    data.write_text(rows)

    job.train("--resume")
    job.train("--resume", *settings("run.steps=8"))
    assert job.metrics()[:4] == before
    assert_each_once(job, steps=8, every=2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["reward.function=rewards.py:broken"], "no such column"),
        (["reward.function=rewards.py:broken", "reward.on_error=fail"], "train.jsonl, line"),
        (["reward.function=rewards.py:constant", "algorithm.drop_flat_groups=true"], "was 0.5"),
        (
            ["eval.heldout.reward={function='rewards.py:broken',on_error='fail'}"],
            "evaluation heldout",
        ),
    ],
)
def test_a_run_that_cannot_make_progress_stops_with_the_cause(job, changes, cause):
    output = job.train(*settings("staleness.max_fruitless_groups=10", *changes), status=1)
    assert cause in output.splitlines()[-1]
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
    job.train(*broken, status=1)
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
    assert "another rollmesh is running" in job.command("up", job.config, "--resume", status=2)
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
        survivor = (await reward_process()).parent()
        stream = asyncio.create_task(read_stream())
        victim = (await reward_process()).parent()
        assert [worker.groups_in_flight for worker in await client.workers()] == [1, 1]
        lost = asyncio.create_task(client.generate(request()))
        victim.kill()
        assert (await reward_process()).parent() == survivor
        (job.folder / "open").touch()

        events = await stream
        assert [event.restarted for event in events].count(True) == 1
        assert events[-1].result.worker == (await unary).worker == (await lost).worker


async def test_a_frozen_worker_leaves_the_fleet_and_its_request_moves_on(job):
    job.start("up", *settings("rollout.workers=2"))
    frozen, healthy = (job.services()[name] for name in ("rollout-0", "rollout-1"))
    os.kill(frozen["pid"], signal.SIGSTOP)
    async with job.client() as client:
        replies = await asyncio.gather(
            *(client.generate(request(), timeout_s=60) for _ in range(2))
        )
        assert [reply.worker for reply in replies] == [healthy["address"]] * 2
        assert [worker.address for worker in await client.workers()] == [healthy["address"]]

        os.kill(frozen["pid"], signal.SIGCONT)
        async with asyncio.timeout(30):
            while len(await client.workers()) < 2:
                await asyncio.sleep(0.1)
