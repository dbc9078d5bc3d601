"""An evaluation's metrics, and how its samples reach the run's folder."""

import itertools
import random
import statistics
import tracemalloc
from pathlib import Path

import pytest

from rollmesh import limits
from rollmesh.errors import InvalidArgument
from rollmesh.runs.jsonl import iter_jsonl, read_jsonl
from rollmesh.runs.large_values import LargeValueReader
from rollmesh.runs.run_dir import RunDir
from rollmesh.v1.staleness_pb2 import RunState
from rollmesh.v1.trainer_pb2 import RecordEvaluationRequest
from rollmesh_driver.evaluation.sample_buffer import SampleBuffer
from rollmesh_driver.evaluation.summary import SampleScore, pass_at_k, summarize
from rollmesh_trainer.ingest.evaluation_samples import EvaluationRecorder


@pytest.mark.parametrize(("on_error", "filled"), [("unscored", None), ("zero", 0.0)])
def test_no_failure_raises_a_metric_above_that_of_the_same_completions(job, on_error, filled):
    reward = f"eval.heldout.reward.on_error={on_error}"
    (section,) = job.load(reward, "eval.heldout.pass_reward=0.0").eval
    rng = random.Random(0)
    for _ in range(200):
        values = rng.choice([(0, 1), (-1, 1), (-9, -3, -1), (2, 5)])
        rows = [[SampleScore(rng.choice(values), False) for _ in range(4)] for _ in range(5)]
        whole = summarize(rows, section, [])
        assert whole.reward == statistics.fmean(s.reward for row in rows for s in row)
        fails = rng.choice([lambda s: s.reward == min(values), lambda _: rng.random() < 0.5])  # noqa: B023
        broken = [[SampleScore(filled, True) if fails(s) else s for s in row] for row in rows]
        result = summarize(broken, section, [whole.reward_floor])
        assert result.reward <= whole.reward
        assert all(result.pass_at[k] <= whole.pass_at[k] for k in (1, 2, 4))


def test_an_episode_that_was_scored_after_its_agent_failed_keeps_its_score(job):
    (section,) = job.load().eval
    result = summarize([[SampleScore(1.0, True), SampleScore(None, True)]], section, [])
    assert (result.reward, result.reward_scored, result.reward_errors) == (0.5, 1, 2)
    assert not summarize([[SampleScore(None, True)]], section, []).HasField("reward")


async def record(folder, chunks, name="heldout"):
    async def state():
        return RunState(holds=["heldout"])

    async def requests():
        for chunk in chunks:
            yield RecordEvaluationRequest(run_id="run", name=name, chunk=chunk)

    await EvaluationRecorder(folder, "run", state).record(requests())


async def test_an_evaluation_far_larger_than_a_group_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUP_BYTES", 4 * limits.MIB)
    folder, rows = RunDir(tmp_path), random.Random(0).sample(range(40), 40)
    tracemalloc.start()
    try:
        with SampleBuffer() as buffer:
            for row in rows:
                line = {"row": row, "metadata": {"tests": f"{row:02}" * 500_000}}
                buffer.add(row, [line | {"response": str(n) * 50_000} for n in range(8)])
            await record(folder, buffer.chunks())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20e6 and buffer.size < 60e6
    path, large = folder.evaluation_samples("heldout", 0), LargeValueReader()
    lines = (large.restore(line, path) for line in iter_jsonl(path))
    found = [(s["row"], int(s["metadata"]["tests"][:2]), int(s["response"][0])) for s in lines]
    assert found == [(row, row, n) for row in range(40) for n in range(8)]


@pytest.mark.parametrize("name", ["heldout", "../other"])
@pytest.mark.parametrize("bad", [b"[1]\n", b"\n", b'{"a": NaN}', b"\xff\n"])
async def test_a_bad_line_is_refused_and_the_earlier_samples_stay(tmp_path, name, bad):
    folder = RunDir(tmp_path)
    await record(folder, [b'{"rew', b'ard": 1}\n{"reward"', b": 2}"])
    with pytest.raises(InvalidArgument, match="not a JSON object"):
        await record(folder, [b'{"reward": 3}\n', bad], name)
    (path,) = filter(Path.is_file, tmp_path.rglob("*"))
    assert read_jsonl(path) == [{"reward": 1}, {"reward": 2}]


def test_pass_at_k_is_the_share_of_all_choices_that_have_a_pass():
    groups = [[1, 0, 0.5, None, 2, 0], [0] * 6, [1] * 6]
    expected = {
        k: statistics.fmean(
            any((reward or 0) >= 1 for reward in chosen)
            for rewards in groups
            for chosen in itertools.combinations(rewards, k)
        )
        for k in (1, 2, 4, 6)
    }
    assert pass_at_k(groups, 1.0) == pytest.approx(expected)
    assert pass_at_k([[0.5], [0.4]], 0.5) == {1: 0.5}
