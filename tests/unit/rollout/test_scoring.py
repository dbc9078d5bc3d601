"""The scores of responses and episodes that fail."""

from dataclasses import replace

import pytest
from prometheus_client import CollectorRegistry

from rollmesh import RewardSample
from rollmesh.algorithms.advantages.dr_grpo import dr_grpo
from rollmesh.config.sections.reward import RewardSection
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.agent import agent_to_proto
from rollmesh.generation.proto_convert import mask_to_proto, reward_to_proto, sampling_to_proto
from rollmesh.rewards.allowlist import RewardAllowlist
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
from rollmesh_rollout.metrics import WorkerMetrics
from rollmesh_rollout.openai_api.episodes import running_episodes
from rollmesh_rollout.request import parse_request
from rollmesh_rollout.scoring import GroupScorer, fill_in_lowest, write_score
from rollmesh_rollout.worker import Worker
from rollmesh_trainer.algorithms.advantages import compute_advantages
from rollmesh_trainer.algorithms.filters import GroupFilter
from tests.support.sessions import ScriptedEngine, call_text, chat_folder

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


async def test_a_response_that_leaves_no_score_gets_its_groups_lowest(job):
    async def grade(texts, function="one", **keys):
        reward = RewardSection(function=f"own.py:{function}", timeout_s=0.5, retries=0, **keys)
        inputs = [RewardSample("", text, [], None, {}, [], "stop") for text in texts.split()]
        group = Group(samples=[Sample() for _ in inputs])
        for sample, score in zip(group.samples, await pool.score(reward, inputs), strict=True):
            write_score(sample, score)
        fill_in_lowest(group)
        return group

    def rewards(group):
        return [sample.reward if sample.HasField("reward") else None for sample in group.samples]

    async with RewardPool(job.folder, 1) as pool:
        looped = await grade("1 loop x x")
        assert compute_advantages([looped], dr_grpo)[0] == [0.75, -0.25, -0.25, -0.25]
        assert "timed out" in looped.samples[1].reward_error
        assert rewards(await grade("5 3 x down skip")) == [5, 3, 3, None, None]
        assert rewards(await grade("0 0 x")) == [0, 0, -1]
        assert rewards(await grade("5 3 x", on_error="unscored")) == [5, 3, None]
        # One response spoils a group's call, and the others are still scored.
        spoilt = await grade("5 x 3", "batch", mode="group")
        assert rewards(spoilt) == [5, 3, 3]
        assert [bool(sample.reward_error) for sample in spoilt.samples] == [False, True, False]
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
    engine = ScriptedEngine(tokenizer, replies)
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
    allowlist = RewardAllowlist(config.rewards.values())

    async def without_a_ledger(*_):
        return replace(parse_request(request, tokenizer, allowlist), is_training=is_training), None

    monkeypatch.setattr(Worker, "_check", without_a_ledger)
    async with RewardPool(job.folder, 1) as pool, running_episodes(config) as episodes:
        scorer = GroupScorer(pool, allowlist, tokenizer, Observable(RunState()))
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
    samples = await generate(job, tiny, monkeypatch, "own.py:agent", replies, 6, is_training)
    assert [sample.reward if sample.HasField("reward") else None for sample in samples] == expected
    assert [bool(sample.reward_error) for sample in samples] == [False] * 2 + [True] * 4
    assert "Max turns" in samples[3].reward_error and "could not convert" in samples[3].reward_error

    # An agent that raises in every episode still stops the run.
    groups = GroupFilter(job.load("staleness.max_fruitless_groups=1"))
    causes = [groups.cause_to_drop(Group(samples=[samples[2]] * 2)) for _ in range(2)]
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
