"""A tiny version of each benchmark. No time is asserted here."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.jobs import settings


@pytest.fixture
def benchmark(job, tiny):
    def run(name, *flags, status=0):
        job.env["PYTHONPATH"] = str(Path(__file__).parents[2])
        small = settings(f"model.name={tiny.folder('llama')}", "run.steps=3")
        process = job.spawn(*flags, *small, program=(sys.executable, "-m", f"benchmarks.{name}"))
        return job.finish(process, status)

    return run


def test_step_time_runs_trl_and_every_variant_on_the_same_work(benchmark):
    output = benchmark("step_time", "--rounds", "1")
    rows = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("| ")][1:]

    assert [row[0].split(",")[0].strip() for row in rows] == ["TRL", *["rollmesh"] * 3]
    # A random model seldom ends an answer, so each side samples nearly 4 x 16 x 12 tokens a step.
    assert all(700 <= int(row[3]) <= 768 for row in rows)


def test_demo_seeds_fails_for_a_model_that_cannot_learn_the_task(benchmark):
    output = benchmark("demo_seeds", "--seeds", "0", status=1)
    assert "0% at step 3" in output and "0 of 1 seeds learned" in output


def test_algorithms_distils_from_a_local_teacher_with_no_reward(benchmark, tiny):
    teacher = tiny.folder("qwen3")
    output = benchmark("algorithms", "--only", "distillation", "--teacher", teacher, status=1)
    assert "distillation: 0% at step 0, 0% at step 3" in output and "0 of 1 learned" in output


def test_weight_sync_measures_a_delta_against_the_whole(benchmark):
    output = benchmark("weight_sync", "--only", "delta")
    whole, delta = (line.split("|")[1:-1] for line in re.findall(r"^\| .*", output, re.M)[1:])
    assert (whole[4].strip(), whole[5].strip()) == ("100.0%", "1.00")
    assert 0 < float(delta[4].strip(" %")) < 10


def test_rank_memory_reports_each_kind_of_work(benchmark):
    (row,) = [
        line
        for line in benchmark("rank_memory", "--layouts", "fsdp").splitlines()
        if "| fsdp" in line
    ]
    assert [int(size) >= 0 for size in row.split("|")[2:-1]] == [True] * 7


def test_data_start_reads_every_row_with_both_readers(benchmark):
    output = benchmark("data_start", "--rows", "100", "--formats", "parquet")
    rows = re.findall(r"^\| rows\.parquet \| (\w+) \| (\d+) ", output, re.M)
    assert rows == [("rollmesh", "100"), ("datasets", "100")]
