"""An evaluation's figures, and the way of samples into a run's folder."""

import json
import random
import shutil
import statistics
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from rollmesh import limits
from rollmesh.errors import InputError, InvalidArgument
from rollmesh.runs.jsonl import iter_lines, read_jsonl
from rollmesh.runs.large_values import MAX_INLINE_BYTES, LargeValues, set_aside, with_values
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.run_metadata import RunMetadata, write_record
from rollmesh.v1 import generation_pb2 as pb
from rollmesh.v1.staleness_pb2 import RunState
from rollmesh.v1.trainer_pb2 import RecordEvaluationRequest
from rollmesh_cli.launcher.evaluation_results import protect_results
from rollmesh_cli.ui.progress import LiveProgress
from rollmesh_driver.evaluation.sample_buffer import SampleBuffer
from rollmesh_driver.evaluation.summary import SampleScore, summarize
from rollmesh_staleness.ledger.types import Evaluation
from rollmesh_staleness.storage.sqlite import LedgerStore
from rollmesh_trainer.ingest.evaluation_samples import EvaluationRecorder
from rollmesh_trainer.monitoring.run_logger import RunLogger
from rollmesh_trainer.step import StepMetrics

RELEASED = Path(__file__).parents[2] / "fixtures/run-0.1.0/run"


@pytest.mark.parametrize(("on_error", "filled"), [("unscored", None), ("zero", 0.0)])
def test_no_failure_raises_a_figure_above_the_same_answers_scores(job, on_error, filled):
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


def test_a_released_ledger_keeps_its_evaluations_and_takes_new_ones(tmp_path):
    path = shutil.copy(RELEASED / "ledger-copy.sqlite", tmp_path)
    new = Evaluation("heldout", 9, "d", -0.5, 4, 1, 1, "[]", 0.0, -2.0, 3)
    with closing(LedgerStore(path)) as store:
        old = store.evaluations()
        store.save_evaluation(new)
        assert store.evaluations() == [*old, new] and store.newest_evaluations() == [new]
    logged = read_jsonl(RELEASED / "evals.jsonl")[0]
    assert (old[0].reward, old[0].reward_floor) == (logged["reward"], None)


def test_eval_spares_a_runs_first_evaluation_which_a_mended_run_repeats(job):
    folder, config = RunDir(job.run_dir), job.load()
    write_record(folder.record, RunMetadata(run_id="run", config=config))
    no_steps = config.model_copy(update={"run": config.run.model_copy(update={"steps": 0})})
    protect_results(folder, no_steps)
    folder.evals.write_text('{"name": "heldout", "step": 0}\n')
    protect_results(folder, config)
    with pytest.raises(InputError, match="already holds a run; choose another"):
        protect_results(folder, no_steps)


def test_each_step_shows_its_failures_and_their_cause_and_repeats_no_large_value(job, capsys):
    folder, metadata = RunDir(job.run_dir), {"tests": "x" * 10**6, "level": 3}
    progress = LiveProgress(job.load(), folder, first_version=0)
    spans = [pb.VersionSpan(version=0, end=1)]
    causes = ["", "OSError: rare", "KeyError: 'tests'", "KeyError: 'tests'"]
    samples = [
        pb.Sample(loss_mask=[True], version_spans=spans, reward=n, reward_error=cause)
        for n, cause in enumerate(causes)
    ]
    group = pb.Group(samples=samples, label_json='"7"', metadata_json=json.dumps(metadata))
    figures = StepMetrics(**dict.fromkeys(StepMetrics.__annotations__, 0))
    run_logger = RunLogger(folder)
    for step in (1, 2):
        timing = {"learning_rate": 1, "seconds": 1, "training": []}
        run_logger.log_step(step, [group], [[0] * 4], [], figures, **timing)
    run_logger.log_dropped(group, 3, "flat")
    progress.show_lines(2)
    shown = capsys.readouterr().out.splitlines()
    assert sum(text.endswith("3 failed: KeyError: 'tests'") for text in shown) == 2
    assert any(text.startswith("warning:") and "KeyError: 'tests'" in text for text in shown)

    assert sum(path.stat().st_size for path in folder.samples.rglob("*.json*")) < 1.02e6
    for path in (folder.trained_samples(2), folder.dropped_samples(0)):
        line = read_jsonl(path)[-1]
        assert (line["label"], line["metadata"]) == ("7", {"level": 3})
        assert LargeValues().whole(line, path)["metadata"] == metadata


def test_many_small_entries_are_large_together_and_a_line_cannot_name_another_file(tmp_path):
    folder = RunDir(tmp_path)
    path, line = folder.trained_samples(1), {"metadata": {f"case {n}": n for n in range(9999)}}
    written = with_values(line, set_aside(line, folder, path))
    assert len(json.dumps(written["metadata"])) <= MAX_INLINE_BYTES
    assert LargeValues().whole(written, path) == line
    with pytest.raises(InputError, match="rollmesh samples DIR --json"):
        LargeValues().whole(written, tmp_path / "moved.jsonl")
    own = {"stored_in": {"label": "../run.json"}}
    assert LargeValues().whole(own, path) == own


async def record(folder, chunks, name="heldout"):
    async def state():
        return RunState(holds=["heldout"])

    async def pieces():
        for chunk in chunks:
            yield RecordEvaluationRequest(run_id="run", name=name, chunk=chunk)

    await EvaluationRecorder(folder, "run", state).record(pieces())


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
    path, large = folder.evaluation_samples("heldout", 0), LargeValues()
    lines = (large.whole(line, path) for line in iter_lines(path))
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
