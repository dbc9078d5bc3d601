"""SGLang and several ranks, through the real commands."""

import signal
import statistics
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from transformers import AutoModelForCausalLM

from tests.support.jobs import settings, wait_until
from tests.support.models import make_tokenizer
from tests.support.tools import sglang_settings

pytestmark = pytest.mark.timeout(900)


def slow_down_the_reward(job):
    """Until `hurry` exists."""
    path = job.folder / "rewards.py"
    pause = "    time.sleep(0 if Path('hurry').exists() else 0.5)\n    share ="
    path.write_text(path.read_text().replace("    share =", pause))


def descendants(job, service, word):
    found = []
    for process in psutil.Process(job.services()[service]["pid"]).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


def assert_each_once(job, steps):
    assert [line["step"] for line in job.metrics()] == list(range(1, steps + 1))
    assert job.trained_slots() == list(range(2 * steps))


def test_sglang_and_megatron_learn_and_agree_after_every_broadcast_whatever_dies(job):
    slow_down_the_reward(job)
    launcher = job.start(
        "train",
        *settings(*sglang_settings(), "weights.transport=broadcast", "weights.bucket_mb=0.03"),
        *settings("trainer.backend=megatron", "trainer.ranks=2", "trainer.tensor_parallel=2"),
        *settings("run.steps=30", "staleness.max_staleness=0", "trainer.checkpoint_every=2"),
        *settings("eval.heldout.every=30", "staleness.max_attempts=1"),
        seconds=400,
    )
    wait_until(lambda: len(job.metrics()) >= 3)
    first_rank = psutil.Process(job.services()["trainer"]["pid"])
    (second_rank,) = descendants(job, "trainer", "serve")
    second_rank.kill()
    wait_until(lambda: not first_rank.is_running(), seconds=10)
    wait_until(lambda: len(job.metrics()) >= 6, seconds=200)

    worker = job.services()["rollout-0"]["pid"]
    (scheduler,) = descendants(job, "rollout-0", "scheduler")
    scheduler.kill()
    steps = len(job.metrics())
    wait_until(lambda: len(job.metrics()) >= steps + 2, seconds=300)
    assert job.services()["rollout-0"]["pid"] == worker
    (job.folder / "hurry").touch()
    job.finish(launcher)

    assert_each_once(job, 30)
    gaps = [line["logprob_gap_max"] for line in job.metrics() if line["trained_tokens"]]
    assert len(gaps) >= 10 and max(gaps) < 1e-4
    rewards = [line["reward"] for line in job.metrics()]
    assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.3
    ways = {line["transport"] for line in job.log("rollout-0") if "transport" in line}
    assert ways == {"broadcast"}
    assert not job.processes()


def test_two_nodes_under_torchrun_checkpoint_for_either_and_resume_as_one_megatron_rank(job, tiny):
    slow_down_the_reward(job)
    staleness, router, trainer, meeting, second = job.free_addresses(5)
    peers = ["--staleness", staleness, "--router", router, "--trainer", trainer]
    job_flags = settings("run.steps=12", "staleness.max_staleness=0", "rollout.drain_s=2")
    job_flags += settings("staleness.lease_s=5")
    job_flags += settings(f"model.name={tiny.folder('moe')}", "algorithm.routing_replay=true")
    flags = ["--config", job.config, *job_flags, *peers]
    listens = {"staleness": staleness, "router": router, "rollout": "127.0.0.1:0"}
    services = [job.spawn("serve", name, *flags, "--listen", at) for name, at in listens.items()]
    driver = job.spawn("serve", "driver", *flags)

    def start_node(number, listen):
        torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2", "--nproc-per-node=1"]
        torchrun += [f"--node-rank={number}", "--master-addr=127.0.0.1"]
        torchrun += [f"--master-port={meeting.split(':')[1]}", "--module", "rollmesh_cli"]
        own = ["--listen", listen, *settings("trainer.ranks=2")]
        return job.spawn("serve", "trainer", *flags, *own, program=torchrun)

    job.env["GLOO_SOCKET_IFNAME"] = "lo"
    nodes = [start_node(0, trainer), start_node(1, second)]
    wait_until(lambda: len(job.metrics()) >= 3, seconds=200)
    assert job.command("health", second) == "SERVING\n"
    nodes[1].send_signal(signal.SIGTERM)
    for node in nodes:
        assert node.wait(60) != 0
    (checkpoint,) = job.run_dir.glob("checkpoints/*")
    assert checkpoint.name == f"step-{len(job.metrics())}" != "step-12"
    assert len([*checkpoint.glob("weights-*")]) == 2
    # Each stops in good time, although its peers are stopping too.
    for process in (*services, driver):
        process.terminate()
    assert {process.wait(40) for process in (*services, driver)} == {143}

    (job.folder / "hurry").touch()
    job.train("--resume", *job_flags, *settings("trainer.backend=megatron"))
    assert_each_once(job, 12)
    assert all(line["logprob_gap_max"] < 1e-4 for line in job.metrics() if line["trained_tokens"])
    AutoModelForCausalLM.from_pretrained(job.run_dir / "final")


def test_a_model_that_cannot_load_in_shards_is_named_and_no_rank_is_left(job, tiny):
    model = tiny.reference("llama")
    weights = {name: value for name, value in model.state_dict().items() if "1.mlp" not in name}
    folder = job.folder / "model"
    model.save_pretrained(folder, state_dict=weights)
    make_tokenizer().save_pretrained(folder)
    flags = settings(f"model.name={folder}", "trainer.ranks=2")
    assert "layers.1.mlp" in job.train(*flags, status=2)
    assert not job.processes()
