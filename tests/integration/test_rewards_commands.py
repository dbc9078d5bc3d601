"""The dry run in `check`, the `score` command, and what a run does about a useless reward."""

import json
import subprocess
import sys

import pytest

from rollmesh.config.sections.reward import RewardSection
from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, RunError
from rollmesh.runs.training_warnings import Advisor
from rollmesh.v1 import Group, Sample
from rollmesh_cli.commands.check.job import check_job
from rollmesh_cli.commands.check.rewards import try_job
from rollmesh_cli.commands.score import score_file
from rollmesh_trainer.algorithms.filters import GroupFilter
from tests.support.endpoint import Endpoint
from tests.support.jobs import write_rows

WITH_PENALTY = (
    "reward={parts=[{name='task',function='math',weight=0.3},"
    "{name='long',function='overlong',kwargs={buffer=4}}]}"
)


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


def test_dynamic_sampling_looks_past_the_overlong_penalty(job):
    def group(*pairs):
        return Group(
            samples=[
                Sample(reward=0.3 * task + long, components={"task": task, "long": long})
                for task, long in pairs
            ]
        )

    groups = GroupFilter(job.load(WITH_PENALTY, "algorithm.drop_flat_groups=true"))
    assert "was 0.3 before the overlong penalty" in groups.cause_to_drop(group((1, 0), (1, -0.1)))
    assert groups.cause_to_drop(group((1, -0.3), (0, 0))) is None
    assert groups.cause_to_drop(Group(samples=[{"reward": 0}, {"reward": 1}])) is None
    assert GroupFilter(job.load(WITH_PENALTY)).cause_to_drop(group((0, 0), (0, -1))) is None


@pytest.mark.parametrize(
    ("sample", "words"), [({}, "returned None"), ({"reward": 0, "reward_error": "boom"}, "boom")]
)
def test_a_long_streak_without_any_score_stops_making_steps(job, sample, words):
    groups = GroupFilter(job.load("staleness.max_fruitless_groups=3"))
    useless, useful = Group(samples=[sample] * 2), Group(samples=[sample, {"reward": 0}])
    causes = [groups.cause_to_drop(g) for g in (*[useless] * 3, useful, *[useless] * 4)]
    assert causes[:-1] == [None] * 7 and words in causes[-1]


def advice(job, *steps):
    advisor = Advisor(job.load("run.steps=10"))
    usual = {"reward": 0.0, "reward_errors": 0, "unscored_fraction": 0}
    usual |= {"flat_fraction": 0.5, "truncated_fraction": 0}
    return [
        " ".join(advisor.on_step(usual | {"step": step} | changes))
        for step, changes in enumerate(steps, start=1)
    ]


def test_a_reward_that_never_varies_draws_one_warning_and_a_learnt_task_none(job):
    flat = {"flat_fraction": 1}
    first, second, third = advice(job, flat, flat, flat)
    assert "never varies" in second and "partial credit" in second and first == third == ""
    assert advice(job, {}, flat, flat, flat) == [""] * 4


def test_responses_that_are_mostly_cut_off_draw_a_warning(job):
    most = {"truncated_fraction": 0.6}
    assert "max_new_tokens = 8. Raise it" in advice(job, {"truncated_fraction": 1})[0]
    assert [*map(bool, advice(job, most, most, {}, most, most, most))] == [False] * 5 + [True]
