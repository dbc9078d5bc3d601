"""The dry run of rewards in `check`, and the `score` command."""

import json
import subprocess
import sys

import pytest

from rollmesh.config.sections.reward import RewardSection
from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, RunError
from rollmesh_cli.commands.check.job import check_job
from rollmesh_cli.commands.check.rewards import try_job
from rollmesh_cli.commands.score import score_file
from tests.support.endpoint import Endpoint
from tests.support.jobs import write_rows


async def dry_run(job, body, *assignments):
    (job.folder / "own.py").write_text(f"import re, socket\ndef score(sample):\n    return {body}")
    config = job.load("reward.function=own.py:score", *assignments, unset=["eval"])
    return (await try_job(config, load_run_data(config, Tokenizer(config.model.source)))).warnings


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("sample.metadata['level']", r"KeyError: 'level' \(.*own\.py, line 3\)"),
        ("sample.response", r"a reward is a finite number.*own\.py, line 2\)"),
        ("{'acc': 1}", r"its keys are \['acc'\]"),
    ],
)
async def test_the_dry_run_refuses_a_reward_that_cannot_work(job, body, words):
    with pytest.raises(InputError, match=rf"own\.py:score.*train\.jsonl, line 1: .*{words}"):
        await dry_run(job, body)


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("sample.metadata['n'] + len(sample.token_ids) + len(sample.messages)", None),
        ("1 + float(sample.response.split('####')[1])", None),
        ("float(re.search('Score: (.)', sample.response)[1])", "NoneType"),
        ("int('x' + sample.response)", "ValueError"),
        ("None", "returned None"),
    ],
)
async def test_the_dry_run_lets_an_odd_response_pass(job, body, warning):
    assert [warning in text for text in await dry_run(job, body)] == ([True] if warning else [])


async def test_the_dry_run_only_warns_of_a_service_that_is_not_up(job):
    with Endpoint() as closed:
        port = closed.url.rpartition(":")[2]
    (own,) = await dry_run(job, f"socket.create_connection(('127.0.0.1', {port}))")
    (url,) = await dry_run(job, "0", f"reward.function={closed.url}")
    assert "ConnectionRefusedError" in own and "Cannot connect" in url


async def test_a_blank_label_is_refused_where_a_built_in_would_reward_silence(job):
    (job.folder / "train.csv").write_text("prompt,label\na,1\nb, \n")
    await check_job(job.load("data.path=train.csv"), with_driver=True)
    with pytest.raises(InputError, match=r"train\.csv, line 3: for token_f1, .* empty"):
        await check_job(
            job.load("data.path=train.csv", "reward.function=token_f1"), with_driver=True
        )


def test_score_runs_a_file_without_torch_or_transformers(tmp_path):
    rows = [{"response": r"\boxed{18}", "label": "9 * 2\n#### 18"}, {"response": "17", "label": 18}]
    write_rows(tmp_path / "answers.jsonl", rows)
    blocking = (
        "import sys; sys.modules.update(torch=None, transformers=None); "
        "from rollmesh_cli.main import main; main()"
    )
    command = [sys.executable, "-c", blocking, "score", "math", "answers.jsonl", "--mode"]
    output = subprocess.check_output([*command, "per_sample"], cwd=tmp_path, text=True)
    assert output == '{"reward": 1.0}\n{"reward": 0.0}\n'
    refused = subprocess.run([*command, "all"], cwd=tmp_path, text=True, capture_output=True)
    assert refused.returncode == 2 and refused.stderr.startswith("error: --mode")


async def test_score_groups_by_prompt_names_columns_and_reports_failures(tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "def f(completions, answer, level, **kwargs):\n"
        "    return [len(completions) * a / n for a, n in zip(answer, level)]"
    )
    lines = [("a", 1, 1), ("a", 2, 4), ("b", 1, 0), ("c", 3, 1)]
    rows = [{"prompt": p, "response": "", "label": label, "level": n} for p, label, n in lines]
    write_rows(path := tmp_path / "answers.jsonl", rows)
    reward = RewardSection(function=f"{tmp_path}/own.py:f", style="trl", retries=0)
    with pytest.raises(RunError, match=r"1 of 4 .* line 3: .*ZeroDivisionError"):
        await score_file(reward, path, "answer")
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["reward"] for line in printed] == [2, 1, None, 3] and "error" in printed[2]

    write_rows(path, [*rows, {"text": "x"}])
    with pytest.raises(InputError, match="line 5: no key 'response'; the keys there are 'text'"):
        await score_file(reward, path, "answer")
