"""A tiny version of each benchmark. No time is asserted here."""

import re
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from benchmarks.throughput.roofline import FlopCounter
from benchmarks.throughput.vs_trl import workloads
from rollmesh.config.load import load_config
from rollmesh.data.tokenizer import Tokenizer
from tests.support.jobs import settings


@pytest.fixture
def benchmark(job, tiny):
    def run(name, *flags, status=0):
        job.env["PYTHONPATH"] = str(Path(__file__).parents[2])
        small = settings(f"model.name={tiny.folder('llama')}", "run.steps=3")
        process = job.spawn(*flags, *small, program=(sys.executable, "-m", f"benchmarks.{name}"))
        return job.finish(process, status)

    return run


def table(output):
    rows = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("| ")]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in rows[1:]}


def test_trl_and_rollmesh_run_the_same_work(benchmark):
    output = benchmark("throughput.vs_trl", "--seeds", "0", "--variants", "synchronous")
    rows = table(output)

    assert list(rows) == ["TRL", "rollmesh", "synchronous"]
    # A random model seldom ends an answer, so each side samples nearly 4 x 16 x 12 tokens a step.
    assert all(700 <= int(row[2]) <= 768 for row in rows.values())
    assert 0 < float(re.search(r"own cost is (.*)%", output)[1]) < 100


def test_the_arithmetic_counts_shared_tokens_once_and_trains_no_flat_group(tmp_path, tiny):
    sets = [f"model.name={tiny.folder('llama')}", "data.chat_template=false"]
    work = workloads(tmp_path, sets, [])["gsm8k-float32"]
    counter = FlopCounter(load_config(work.config, work.sets))
    model = AutoModelForCausalLM.from_pretrained(tiny.folder("llama"))
    body = sum(p.numel() for name, p in model.named_parameters() if "proj.weight" in name)
    head = model.lm_head.weight.numel()

    def flops(advantage):
        group = {"slot": 0, "prompt": "abc", "advantage": advantage}
        return counter.of_step([group | {"token_ids": ids} for ids in ([7, 8, 9], [7, 6, 9])])

    prompt = len(Tokenizer(str(tiny.folder("llama"))).encode("abc"))
    assert flops(0) == 2 * body * (prompt + 3) + 2 * head * 4
    assert flops(1) - flops(0) == 6 * body * (prompt + 3)


def test_the_engine_and_generate_sample_the_same_work(benchmark):
    output = benchmark("throughput.engine_speed", "--rounds", "1", "--without-sglang")
    assert list(table(output)) == ["torch engine", "transformers' generate"]
    # The limits add up to 1,137, and a few answers end sooner.
    assert [900 < int(n) <= 1137 for n in re.findall(r": (\d+) tokens", output)] == [True] * 2


def test_demo_seeds_fails_for_a_model_that_cannot_learn_the_task(benchmark):
    output = benchmark("learning.demo_seeds", "--seeds", "0", status=1)
    assert "0% at step 3" in output and "0 of 1 seeds learned" in output


def test_algorithms_distils_from_a_local_teacher_with_no_reward(benchmark, tiny):
    teacher = tiny.folder("qwen3")
    output = benchmark(
        "learning.algorithms", "--only", "distillation", "--teacher", teacher, status=1
    )
    assert "distillation: 0% at step 0, 0% at step 3" in output and "0 of 1 learned" in output


def test_weight_sync_measures_a_delta_against_the_whole(benchmark):
    output = benchmark("throughput.weight_sync", "--only", "delta")
    whole, delta = (line.split("|")[1:-1] for line in re.findall(r"^\| .*", output, re.M)[1:])
    assert (whole[4].strip(), whole[5].strip()) == ("100.0%", "1.00")
    assert 0 < float(delta[4].strip(" %")) < 10


def test_rank_memory_reports_each_kind_of_work(benchmark):
    (row,) = [
        line
        for line in benchmark("scale.rank_memory", "--layouts", "fsdp").splitlines()
        if "| fsdp" in line
    ]
    assert [int(size) >= 0 for size in row.split("|")[2:-1]] == [True] * 7


def test_data_start_reads_every_row_with_both_readers(benchmark):
    output = benchmark("throughput.data_start", "--rows", "100", "--formats", "parquet")
    rows = re.findall(r"^\| rows\.parquet \| (\w+) \| (\d+) ", output, re.M)
    assert rows == [("rollmesh", "100"), ("datasets", "100")]
