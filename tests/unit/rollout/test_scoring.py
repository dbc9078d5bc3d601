"""The scores of answers and episodes that fail, and the trials that `check` makes."""

import json
import sys
from dataclasses import replace

import pytest
from prometheus_client import CollectorRegistry

from rollmesh import RewardSample
from rollmesh.config.sections.reward import RewardSection
from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.generation.agent import agent_to_proto
from rollmesh.generation.proto_convert import mask_to_proto, reward_to_proto, sampling_to_proto
from rollmesh.rewards.allowlist import ListedRewards
from rollmesh.rewards.pool import RewardPool
from rollmesh.utils.aio import Observable
from rollmesh.v1 import (
    GenerateRequest,
    Group,
    Message,
    Prompt,
    Purpose,
    RunState,
    Sample,
    WeightsId,
)
from rollmesh_cli.commands.check.rewards import try_job
from rollmesh_cli.commands.score import score_file
from rollmesh_rollout.failed_answers import fill_in_lowest
from rollmesh_rollout.metrics import WorkerMetrics
from rollmesh_rollout.openai_api.episodes import running_episodes
from rollmesh_rollout.request import parse_request
from rollmesh_rollout.scoring import GroupScorer, write_score
from rollmesh_rollout.worker import Worker
from rollmesh_trainer.algorithms.advantages import dr_grpo, group_advantages
from rollmesh_trainer.algorithms.custom import Functions, try_functions
from rollmesh_trainer.algorithms.filters import GroupFilter
from tests.support.jobs import write_rows
from tests.support.sessions import Script, call_text, chat_folder

OWN = """
from rollmesh import run_tools

def one(sample):
    while sample.response == "loop":
        pass
    if sample.response == "down":
        raise ConnectionRefusedError
    return None if sample.response == "skip" else float(sample.response)

def batch(samples):
    return [one(sample) for sample in samples]

async def agent(task):
    reply = (await run_tools(task, []))[-1]["content"]
    if reply == "outage":
        raise ConnectionResetError
    if reply.endswith(".0"):
        raise RuntimeError("Max turns exceeded")
    return {"9": 9, "babble": "good"}.get(reply)
"""


@pytest.fixture
def job(job):
    (job.folder / "own.py").write_text(OWN)
    return job


async def test_an_answer_that_leaves_no_score_gets_its_groups_lowest(job):
    async def grade(texts, function="one", **keys):
        reward = RewardSection(function=f"own.py:{function}", timeout_s=0.5, retries=0, **keys)
        samples = [RewardSample("", text, [], None, {}, [], "stop") for text in texts.split()]
        group = Group(samples=[Sample() for _ in samples])
        for row, score in zip(group.samples, await pool.score(reward, samples), strict=True):
            write_score(row, score)
        fill_in_lowest(group)
        return group

    def rewards(group):
        return [row.reward if row.HasField("reward") else None for row in group.samples]

    async with RewardPool(job.folder, 1) as pool:
        looped = await grade("1 loop x x")
        assert group_advantages(looped, dr_grpo) == [0.75, -0.25, -0.25, -0.25]
        assert "timed out" in looped.samples[1].reward_error
        assert rewards(await grade("5 3 x down skip")) == [5, 3, 3, None, None]
        assert rewards(await grade("0 0 x")) == [0, 0, -1]
        assert rewards(await grade("5 3 x", on_error="unscored")) == [5, 3, None]
        # One answer spoils a group's call, and the others are still scored.
        spoilt = await grade("5 x 3", "batch", mode="group")
        assert rewards(spoilt) == [5, 3, 3]
        assert [bool(row.reward_error) for row in spoilt.samples] == [False, True, False]
        broken = [await grade("x y"), await grade("x y", "batch", mode="group")]
    for group in broken:
        assert "could not convert" in GroupFilter(job.load()).cause_to_drop(group)


def test_a_filled_in_score_keeps_a_group_from_being_dropped_as_flat(job):
    parts = "{name='task',function='math'},{name='long',function='overlong',kwargs={buffer=4}}"
    config = job.load(f"reward={{parts=[{parts}]}}", "algorithm.drop_flat_groups=true")
    failed = Sample(components={"long": 0}, reward_error="timed out", takes_lowest=True)
    group = Group(samples=[Sample(reward=1, components={"task": 1, "long": 0}), failed])
    fill_in_lowest(group)
    assert GroupFilter(config).cause_to_drop(group) is None


async def generate(job, tiny, monkeypatch, agent, replies, size, is_training=True):
    config = job.load(
        f"agent={{function='{agent}',max_concurrent=1}}",
        "reward={function='own.py:one',retries=0}",
        "sampling.max_new_tokens=60",
    )
    tokenizer = Tokenizer(str(chat_folder(tiny)))
    engine = Script(tokenizer, replies)
    engine.serving = Observable(WeightsId(digest="any"))
    request = GenerateRequest(
        purpose=Purpose.PURPOSE_EVAL,
        prompt=Prompt(messages=[Message(role="user", content="go")]),
        group_size=size,
        sampling=sampling_to_proto(config.sampling, 0),
        mask=mask_to_proto(True),
        reward=reward_to_proto(config.reward),
        agent=agent_to_proto(config.agent),
        return_group=True,
    )
    listed = ListedRewards(config.rewards.values())

    async def without_a_ledger(*_):
        return replace(parse_request(request, tokenizer, listed), is_training=is_training), None

    monkeypatch.setattr(Worker, "_check", without_a_ledger)
    async with RewardPool(job.folder, 1) as pool, running_episodes(config) as episodes:
        scorer = GroupScorer(pool, listed, tokenizer, Observable(RunState()))
        metrics = WorkerMetrics(CollectorRegistry())
        worker = Worker("", "run", engine, tokenizer, scorer, episodes, None, None, metrics)
        (last,) = [event async for event in worker.generate(request, stream_tokens=False)]
    return last.result.group.samples


@pytest.mark.parametrize(
    ("is_training", "expected"),
    [(True, [9, 4, 2, 2, 2, None]), (False, [9, 4, 2, None, None, None])],
)
async def test_an_episode_that_stops_early_is_scored_as_it_stands(
    job, tiny, monkeypatch, is_training, expected
):
    replies = ["9", "4", "2.0", "x.0", "babble", "outage"]
    rows = await generate(job, tiny, monkeypatch, "own.py:agent", replies, 6, is_training)
    assert [row.reward if row.HasField("reward") else None for row in rows] == expected
    assert [bool(row.reward_error) for row in rows] == [False] * 2 + [True] * 4
    assert "Max turns" in rows[3].reward_error and "could not convert" in rows[3].reward_error

    # An agent that raises in every episode still stops the run.
    groups = GroupFilter(job.load("staleness.max_fruitless_groups=1"))
    causes = [groups.cause_to_drop(Group(samples=[rows[2]] * 2)) for _ in range(2)]
    assert causes[0] is None and "Max turns exceeded" in causes[1]


ON_THE_SDK = """
import agents, openai

agents.set_tracing_disabled(True)

@agents.function_tool
def look_up(key: str) -> str:
    return key

async def run(task):
    client = openai.AsyncOpenAI(base_url=task.base_url, api_key=task.api_key)
    model = agents.OpenAIChatCompletionsModel("policy", client)
    await agents.Runner.run(agents.Agent("clerk", tools=[look_up], model=model), task.messages)
"""


async def test_a_loop_that_the_agents_sdk_ends_is_trained_against(job, tiny, monkeypatch):
    (job.folder / "sdk.py").write_text(ON_THE_SDK)
    replies = ["1", *[call_text("a")] * 10]
    done, looped = await generate(job, tiny, monkeypatch, "sdk.py:run", replies, 2)
    assert (done.reward, looped.HasField("reward"), looped.reward) == (1, True, 0)
    assert "MaxTurnsExceeded" in looped.reward_error


def test_a_loss_and_an_advantage_may_use_relative_imports(job, monkeypatch):
    monkeypatch.setattr("sys.meta_path", [*sys.meta_path])
    monkeypatch.setattr("sys.path", [*sys.path])
    (package := job.folder / "own_method").mkdir()
    (package / "scales.py").write_text("SCALE = 3")
    (package / "steps.py").write_text(
        "from .scales import SCALE\n"
        "def advantage(rewards): return [SCALE * reward for reward in rewards]\n"
        "def loss(batch): return -SCALE * batch.logprobs * batch.advantages"
    )
    keys = (f"algorithm.{key}=own_method/steps.py:{key}" for key in ("advantage", "loss"))
    try_functions(config := job.load(*keys))
    assert Functions.of(config).advantage([1, 2]) == [3, 6]


async def trial(job, *assignments):
    config = job.load(*assignments, unset=["eval"])
    return await try_job(config, load_run_data(config, Tokenizer(config.model.source)))


async def test_check_shows_a_rewards_scores_and_warns_of_0_for_the_label(job):
    write_rows(job.folder / "train.jsonl", [{"prompt": "Who?", "label": ["Ada", "Lovelace"]}])
    right = await trial(job, "reward.function=exact_match")
    shown = right.facts["reward trial"]
    assert shown.startswith("1 for the label; ") and shown.endswith("0 for a wrong answer")
    assert not right.warnings
    zero = await trial(job, "reward={function='rewards.py:constant',kwargs={value=0}}")
    assert ["0 even for the label" in warning for warning in zero.warnings] == [True]


async def test_check_tries_an_agent_on_scripted_replies(job, tiny):
    async def try_agent(body):
        (job.folder / "tried.py").write_text(
            f"import json\nfrom rollmesh import run_tools\nasync def run(task):\n    {body}"
        )
        model = f"model.name={chat_folder(tiny)}"
        return await trial(job, model, "agent.function=tried.py:run", "sampling.max_new_tokens=30")

    write_rows(job.folder / "train.jsonl", [{"prompt": "Who?", "label": "Ada"}])
    reply = "(await run_tools(task, []))[-1]['content']"
    sound = await try_agent(f"return {reply} == task.label")
    assert (sound.facts["agent trial"], sound.warnings) == (
        "it returned 1 after 1 scripted reply",
        [],
    )
    (odd,) = (await try_agent(f"return json.loads({reply})['action']")).warnings
    assert "with scripted replies, " in odd
    with pytest.raises(InputError, match=r"line 1: KeyError: 'level' \(.*tried\.py, line 4\)"):
        await try_agent("task.metadata['level']")
    with pytest.raises(InputError, match="NameError"):
        await try_agent(f"return {reply} == lable")


async def test_score_gives_a_reward_a_stored_episode_whole(tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "def native(sample):\n    print('seen')\n"
        "    return {'score': len(sample.messages), 'ratio': float('nan')}\n"
        "def trl(completions, **_): return [len(completions[0])]"
    )
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "tool", "assistant")]
    line = {"prompt": turns[:1], "response": "a", "messages": turns, "prompt_message_count": 1}
    with_reference = {"response": "b", "messages": turns[:2]}
    write_rows(path := tmp_path / "step-1.jsonl", [line, with_reference])
    for style in ("native", "trl"):
        reward = RewardSection(function=f"{tmp_path}/own.py:{style}", style=style)
        await score_file(reward, path, "label")
    printed = capsys.readouterr()
    assert [json.loads(line)["reward"] for line in printed.out.splitlines()] == [4, 1, 3, 1]
    assert "printed: seen" in printed.err and "line 1: component 'ratio': nan" in printed.err
