"""One whole run of `rollmesh train`, from the command to the model. `make test` runs it."""

import sqlite3
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollmesh.runs.best import read_best
from rollmesh.runs.run_dir import RunDir
from tests.support.jobs import settings

METRICS = """step reward reward_trained reward_std reward/opposite loss grad_norm lr kl entropy
    staleness_max logprob_gap response_tokens flat_fraction truncated_fraction unscored_fraction
    step_seconds time"""
SAMPLE_COLUMNS = """step slot prompt response label metadata token_ids reward components advantage
    finish_reason min_version max_version"""


@pytest.mark.gpu
def test_an_asynchronous_run_learns_and_leaves_a_complete_folder(job):
    output = job.train(
        *settings("run.steps=20", "sampling.group_size=8", "eval.heldout.every=10"),
        *settings(
            "trainer.export_every=8", "trainer.checkpoint_every=6", "optimizer.schedule=linear"
        ),
        *("--unset", "data.path", *settings("data.sources.few.path=train.jsonl@[:5]")),
        *settings("data.sources.many.path=train.jsonl@[5:]", "data.sources.many.weight=3"),
    )

    metrics, samples, evals = job.metrics(), job.samples(), job.evals()
    assert [line["step"] for line in metrics] == list(range(1, 21))
    assert statistics.fmean(line["reward"] for line in metrics[-3:]) > metrics[0]["reward"] + 0.3
    assert 1 <= max(line["staleness_max"] for line in metrics) <= 4
    assert [line["lr"] for line in metrics] == pytest.approx([n / 2000 for n in range(20, 0, -1)])
    assert metrics[0].keys() >= set(METRICS.split())
    assert samples[0].keys() >= set(SAMPLE_COLUMNS.split())
    assert job.trained_slots() == list(range(40)) and len(samples) == 320
    for line in metrics:
        own = [sample for sample in samples if sample["step"] == line["step"]]
        assert line["reward"] == pytest.approx(statistics.fmean(s["reward"] for s in own))
        assert line["reward/opposite"] == pytest.approx(1 - line["reward"])
        assert line["response_tokens"] == sum(len(s["token_ids"]) for s in own)
        for source in {sample["source"] for sample in own}:
            rewards = [s["reward"] for s in own if s["source"] == source]
            assert line[f"source/{source}/reward"] == pytest.approx(statistics.fmean(rewards))
    assert all(s["prompt"] == f"train row {s['metadata']['n']}" for s in samples)
    assert all((s["source"] == "few") == (s["metadata"]["n"] < 5) for s in samples)
    assert sum(s["source"] == "few" for s in samples) == len(samples) / 4

    assert [(line["step"], line["sample_count"]) for line in evals] == [(0, 3), (10, 3), (20, 3)]
    evaluated = job.samples("eval/heldout")
    assert all(s["min_version"] == s["max_version"] == s["step"] for s in evaluated)
    model = AutoModelForCausalLM.from_pretrained(job.run_dir / "final")
    tokenizer = AutoTokenizer.from_pretrained(job.run_dir / "final")
    for sample in evaluated[-3:]:
        ids = tokenizer(f"user: {sample['prompt']}<end>assistant:", return_tensors="pt").input_ids
        assert (
            model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist() == sample["token_ids"]
        )

    assert {path.name for path in job.run_dir.glob("exports/*")} == {"step-8", "step-16"}
    assert (
        AutoModelForCausalLM.from_pretrained(job.run_dir / "exports/step-8").dtype == torch.float32
    )
    assert {path.name for path in job.run_dir.glob("checkpoints/*")} == {"step-18", "step-20"}
    best = max(evals, key=lambda line: line["reward"])
    assert read_best(RunDir(job.run_dir)).step == best["step"]
    assert f"best {best['reward']:.3f} (step {best['step']})" in output
    assert not [*job.run_dir.glob("journal/*"), *job.run_dir.glob("mesh.json"), *job.processes()]
    ledger = sqlite3.connect(job.run_dir / "ledger-copy.sqlite")
    assert ledger.execute("SELECT state, COUNT(*) FROM tokens").fetchall() == [("trained", 40)]
    assert (
        "step 10/20  reward" in output and "left" in output and "eval heldout at step 20" in output
    )
