import json
import signal
from importlib.metadata import version

import pytest

from tests.support.jobs import settings, wait_until


def test_the_version_is_the_packages(job):
    assert job.command("--version") == f"rollmesh {version('rollmesh')}\n"


def test_init_writes_a_job_that_checks_and_trains(job, tiny):
    job.command("init", "mine")
    model = settings(f"model.name={tiny.folder('llama')}")
    summary = job.command("check", "mine/config.toml", *model)
    assert "system: Answer only.<end>user: " in summary and "reward.py:score" in summary

    job.run_dir = job.folder / "mine" / "run"
    job.command("train", "mine/config.toml", *model, *settings("run.steps=1"))
    assert "reward/found" in job.metrics()[0]
    assert "already has config.toml" in job.command("init", "mine", status=2)


def test_check_prints_the_resolved_config_and_the_rows_as_json(job):
    (job.folder / "noisy.py").write_text("print('hello')\ndef score(sample): ...")
    process = job.spawn("check", job.config, "--json", *settings("reward.function=noisy.py:score"))
    report = json.loads(process.communicate()[0])

    assert report["config"]["sampling"]["use_rollout_sampling_mask"] is True
    assert report["config"]["staleness"]["lookahead"] == 1
    assert len(report["rows"]) == 50
    assert report["rows"][7] == {"prompt": "train row 7", "label": "7", "metadata": {"n": 7}}


def test_data_cannot_steer_the_terminal(job):
    (job.folder / "train.jsonl").write_text('{"prompt": "\\u001b[2Jhi", "label": "x"}')
    output = job.command("check", job.config)
    assert "\\x1b[2Jhi" in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (settings("sampling.topk=4"), "did you mean sampling.top_k"),
        (["--unset", "sampling.top_k"], "config.toml: sampling.top_p needs sampling.top_k"),
        (["--unset", "data"], "data.path is required"),
        (settings("data.path=absent.jsonl"), "absent.jsonl: No such file"),
        (settings("data.path=~nobody.jsonl"), "~nobody.jsonl: No such file"),
        (settings("run.report_to=mlflow"), "run.report_to must be 'tensorboard' or 'wandb'"),
        (settings("data.path=empty.jsonl"), "empty.jsonl: there are no rows"),
        (settings("eval.heldout.path=rewards.py"), "rewards.py, line "),
        (settings("data.label_key=answer"), "train.jsonl, line 1: no key 'answer'"),
        (settings("data.label_key=", "reward.function=token_f1"), "line 1: for token_f1"),
        (settings("reward.function=rewards.py:absent"), "has no function 'absent'"),
        (settings("eval.heldout.reward.function=broken.py:f"), "broken.py, line 1"),
        (settings("reward.function=token_f1", "reward.mode=group"), "one sample at a time"),
        (settings("reward.function=none"), "rollmesh up"),
        (settings("sampling.stop_token_ids=[99999]"), "stop_token_ids has the id 99999"),
        (settings("model.name=."), "model.name: cannot load"),
        (["--run-dir", "empty.jsonl"], "cannot write in empty.jsonl"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_before_any_service_starts(job, flags, words):
    (job.folder / "empty.jsonl").touch()
    (job.folder / "broken.py").write_text("def f(:")
    (message,) = job.train(*flags, status=2).splitlines()
    assert words in message
    assert not job.run_dir.exists()


def test_a_new_run_overwrites_nothing(job):
    (job.run_dir / "final").mkdir(parents=True)
    assert "final is in the way" in job.train(status=2)


def test_serve_says_which_flag_is_wrong(job):
    assert "needs --staleness" in job.command("serve", "trainer", status=2)
    assert "needs --config" in job.command("serve", "staleness", status=2)
    assert "HOST:PORT" in job.command("serve", "router", "--listen", "50051", status=2)


def test_five_services_started_by_hand_in_any_order_train_to_the_end(job):
    addresses = dict(zip(("trainer", "router", "staleness"), job.free_addresses(3), strict=True))
    peers = [word for name, address in addresses.items() for word in (f"--{name}", address)]

    services = {}
    for name in ("driver", "rollout", *addresses):
        listen = addresses.get(name, "127.0.0.1:0")
        # The ledger lies apart from the run's folder, as it does in containers.
        folder = job.run_dir if name == "trainer" else job.folder / name
        flags = ["--config", job.config, "--listen", listen, "--run-dir", folder, *peers]
        services[name] = job.spawn("serve", name, *flags)
    for name in ("trainer", "driver"):
        job.finish(services.pop(name))

    # No launcher compares the job with its record here, so the ledger has to.
    driver = ["serve", "driver", "--config", job.config, *peers]
    assert "or their order has" in job.command(*driver, *settings("run.seed=1"), status=2)
    for name, words in (("test", "rows of eval.heldout"), ("train", "rows of data.path")):
        data = job.folder / f"{name}.jsonl"
        data.write_text(data.read_text().replace("row 1", "row one"))
        assert f"{words} have changed" in job.command(*driver, status=2)
    job.command(*driver, "--accept-changes")
    for process in services.values():
        process.send_signal(signal.SIGTERM)
        job.finish(process, status=143)

    assert [line["step"] for line in job.evals()] == [0, 2, 4]
    assert job.trained_slots() == list(range(8))
    wait_until(lambda: not job.processes(), seconds=5)


def test_a_trainer_that_is_stopped_with_the_ledger_does_not_wait_for_it(job):
    (ledger,) = job.free_addresses(1)
    staleness = job.spawn("serve", "staleness", "--config", job.config, "--listen", ledger)
    trainer = job.spawn("serve", "trainer", "--config", job.config, "--staleness", ledger)
    wait_until((job.run_dir / "metrics.jsonl").exists)
    assert "a rollout worker, as none is ready" in wait_until(
        lambda: "to load" not in (status := job.command("status", ledger)) and status
    )
    staleness.terminate()
    staleness.wait()
    trainer.terminate()
    assert trainer.wait(40) == 143
