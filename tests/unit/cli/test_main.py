"""The commands, as far as they get without a service. All run in this process."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

from rollmesh_cli.main import COMMANDS
from tests.support.jobs import settings


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_and_has_its_help(rollmesh, name):
    assert f"\n  {name} " in rollmesh("--help")
    assert COMMANDS[name].help in " ".join(rollmesh(name, "--help").split())


def test_the_quick_commands_import_nothing_slow():
    script = """
import sys
import rollmesh_cli.launcher.spawner
from rollmesh_cli.main import load_command
assert not {"grpc", "pydantic"} & sys.modules.keys()
load_command("health")
assert "pydantic" not in sys.modules
for name in ("status", "train", "serve"):
    load_command(name)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_version_is_the_packages(rollmesh):
    assert rollmesh("--version") == f"rollmesh {version('rollmesh')}\n"


def test_check_prints_the_resolved_config_and_the_rows_as_json(job, rollmesh):
    (job.folder / "noisy.py").write_text("print('hello')\ndef score(sample): ...")
    flags = settings("reward.function=noisy.py:score")
    report = json.loads(rollmesh("check", job.config, "--json", *flags, with_stderr=False))

    assert report["config"]["sampling"]["use_rollout_sampling_mask"] is True
    assert report["config"]["staleness"]["lookahead"] == 1
    assert len(report["rows"]) == 50
    assert report["rows"][7] == {"prompt": "train row 7", "label": "7", "metadata": {"n": 7}}


def test_data_cannot_steer_the_terminal(job, rollmesh):
    (job.folder / "train.jsonl").write_text('{"prompt": "\\u001b[2Jhi", "label": "x"}')
    output = rollmesh("check", job.config)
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
def test_bad_input_gets_one_message_and_status_2_before_any_service_starts(
    job, rollmesh, flags, words
):
    (job.folder / "empty.jsonl").touch()
    (job.folder / "broken.py").write_text("def f(:")
    (message,) = rollmesh("train", job.config, *flags, status=2).splitlines()
    assert words in message
    assert not job.run_dir.exists()


def test_a_new_run_overwrites_nothing(job, rollmesh):
    (job.run_dir / "final").mkdir(parents=True)
    assert "final is in the way" in rollmesh("train", job.config, status=2)


def test_serve_says_which_flag_is_wrong(rollmesh):
    assert "needs --staleness" in rollmesh("serve", "trainer", status=2)
    assert "needs --config" in rollmesh("serve", "staleness", status=2)
    assert "HOST:PORT" in rollmesh("serve", "router", "--listen", "50051", status=2)
