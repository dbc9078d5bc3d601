"""What a reward sees of an agent's episode."""

import json

from rollmesh import RewardSample
from rollmesh.rewards.adapters.base import LoadedReward
from rollmesh.rewards.builtin.judge import JudgeRequest
from rollmesh.rewards.types import SampleContext
from rollmesh.rewards.worker_main import call_reward


def test_the_judge_and_other_systems_rewards_see_whole_episodes(job):
    question, last = {"role": "user", "content": "go"}, {"role": "assistant", "content": "done"}
    samples = [
        RewardSample(
            [question],
            "done",
            [question, last, {"role": "tool", "content": found}, last],
            None,
            {},
            [],
            "stop",
        )
        for found in "ab"
    ]
    judge = job.load("reward.function=judge", 'reward.kwargs={url="http://127.0.0.1:1", model="m"}')
    contexts = [SampleContext.without_model(sample) for sample in samples]
    material = json.loads(
        JudgeRequest(judge.reward, samples, contexts).body["messages"][1]["content"]
    )
    assert material["conversation"] == [question, last]
    assert sorted(material["answers"].values()) == [f"tool: {n}\nassistant: done" for n in "ab"]

    def score(function, style):
        context = SampleContext("", [], "", "", prompt_message_count=1)
        call = LoadedReward(function, style, "per_sample", {}, "score")
        return call_reward(call, samples[:1], [context])[0].reward

    assert score(lambda completions, **_: [len(completions[0])], "trl") == 3
    assert score(lambda extra_info, **_: extra_info["num_turns"], "verl") == 4
