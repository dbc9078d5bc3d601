"""Whole runs of `rollmesh train` and `rollmesh up`."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from rollmesh.runs.best import read_best
from rollmesh.runs.run_dir import RunDir
from tests.support.jobs import settings, wait_until, write_rows
from tests.support.models import END
from tests.support.tools import sglang_settings

EXAMPLES = Path(__file__).parents[2] / "examples"
SYNCHRONOUS = "staleness.max_staleness=0"


def group_reward(name, **kwargs):
    arguments = [f"reward.kwargs.{key}={json.dumps(value)}" for key, value in kwargs.items()]
    return settings(f"reward.function=rewards.py:{name}", "reward.mode=group", *arguments)


def test_a_learning_rate_that_wrecks_the_policy_stops_the_run(job):
    output = job.train(*settings("optimizer.lr=10", "trainer.checkpoint_every=1"), status=1)

    last = output.splitlines()[-1]
    assert last.startswith("error: the policy has collapsed") and "go back to step 0" in last
    assert read_best(RunDir(job.run_dir)).step == 0
    assert not [*job.run_dir.glob("checkpoints/*"), *job.run_dir.glob("final"), *job.processes()]


def assert_the_trainer_matches_the_sampler(job, transport):
    assert [line["staleness_max"] for line in job.metrics()] == [0] * 4
    assert all(line["grad_norm"] > 0 and line["logprob_gap_max"] < 1e-4 for line in job.metrics())
    loads = [line for line in job.log("rollout-0") if line["message"] == "loaded weights"]
    assert (3, transport) in [(line["version"], line["transport"]) for line in loads]


@pytest.mark.gpu
class TestTwoWorkersOverGrpcWithAGroupReward:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, new_job):
        with new_job("qwen3") as job:
            write_rows(job.folder / "train.jsonl", [{"prompt": "the only row", "label": ""}])
            flags = settings(SYNCHRONOUS, "weights.transport=grpc", "rollout.workers=2")
            job.train(*group_reward("rank"), *flags, *settings("eval.heldout.every=1"))
            yield job

    def test_the_trainer_matches_the_sampler_at_every_version(self, job):
        assert_the_trainer_matches_the_sampler(job, "grpc")

    def test_evaluations_with_per_sample_rewards_leave_training_its_group_reward(self, job):
        assert [line["step"] for line in job.evals()] == [0, 1, 2, 3, 4]
        assert all(s["components"].keys() == {"opposite"} for s in job.samples("eval/heldout"))
        trained = [(sample["reward"], sample["components"]) for sample in job.samples()]
        assert trained == [(rank, {"group_size": 4}) for rank in range(4)] * 8

    def test_each_slot_and_sample_of_one_prompt_draws_its_own_response(self, job):
        # Two that end at once are alike by chance.
        responses = [tuple(s["token_ids"]) for s in job.samples()[:8] if s["token_ids"] != [END]]
        assert len(set(responses)) == len(responses) >= 6


@pytest.mark.gpu
class TestSharedMemoryWithNoMaskAndFlatGroupsDropped:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, new_job):
        with new_job("gpt2") as job:
            flags = settings("algorithm.drop_flat_groups=true", "data.shuffle=false", SYNCHRONOUS)
            flags += ["--unset", "sampling.top_k", "--unset", "sampling.top_p"]
            job.train(*group_reward("flat_on_even_labels"), *flags)
            yield job

    def test_the_trainer_matches_the_sampler_at_every_version(self, job):
        assert_the_trainer_matches_the_sampler(job, "shared_memory")

    def test_dropped_groups_are_replaced_logged_and_counted(self, job):
        assert job.trained_slots() == list(range(1, 16, 2))
        assert [sample["slot"] for sample in job.samples("dropped")[::4]] == list(range(0, 16, 2))
        for line in job.metrics():
            assert (line["reward_trained"], line["reward"]) == (1.5, 0.75)
            assert line["flat_fraction"] == 0.5


@pytest.mark.gpu
def test_a_run_in_bfloat16_stays_close_to_its_sampler(job):
    job.train(*settings(SYNCHRONOUS, "model.dtype=bfloat16"))
    assert all(1e-4 < line["logprob_gap"] < 0.1 for line in job.metrics())


def test_sampling_and_evaluation_keys_reach_the_engine(job):
    job.train(
        *settings("sampling.group_size=16", "sampling.max_new_tokens=9", "sampling.top_k=3"),
        *settings("sampling.min_p=0.05", f"sampling.stop_token_ids={list(range(100, 160))}"),
        *settings("run.steps=1", "data.shuffle=false", "reward.key=opposite"),
        *settings(
            "eval.heldout.sampling.logit_bias={64=100}", "eval.heldout.sampling.stop=['aaa']"
        ),
        *settings("eval.heldout.sampling.group_size=2", "eval.heldout.reward.kwargs.below=3"),
    )

    samples = job.samples()
    assert [sample["label"] for sample in samples] == ["0"] * 16 + ["1"] * 16
    assert len({sample["token_ids"][0] for sample in samples[:16]}) <= 3
    assert {sample["finish_reason"] for sample in samples} == {"stop", "length"}
    for sample in samples:
        stops = [token == END or 100 <= token < 160 for token in sample["token_ids"]]
        assert stops == (
            [False] * 9
            if sample["finish_reason"] == "length"
            else [False] * (len(stops) - 1) + [True]
        )
        assert sample["reward"] == pytest.approx(1 - sample["components"]["score"])
    evaluated = [(sample["response"], sample["reward"]) for sample in job.samples("eval/heldout")]
    assert evaluated == [("aaa", 0)] * 12


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("workers", "engine", "ranks"), [(2, "torch", 2), (4, "torch", 1), (2, "sglang", 1)]
)
async def test_groups_in_flight_reach_the_whole_budget_with_any_workers_engines_and_ranks(
    job, workers, engine, ranks
):
    launcher = job.start(
        "train",
        *settings(f"trainer.ranks={ranks}", *(sglang_settings() if engine == "sglang" else ())),
        *group_reward("gated", folder=str(job.folder)),
        *settings(f"rollout.workers={workers}", "run.groups_per_step=4", "staleness.lookahead=2"),
        # A worker with room for one group at a time queues the rest.
        *settings(
            "reward.max_concurrent=12", "rollout.max_batch_samples=4", "reward.timeout_s=200"
        ),
        *("--unset", "eval"),
        seconds=400,
    )
    wait_until(lambda: len([*job.folder.glob("entered-*")]) >= 12)
    await asyncio.sleep(1)

    async with job.client() as client:
        status, fleet = await client.status(), await client.workers()
    assert (status.leased, status.free, len([*job.folder.glob("entered-*")])) == (12, 0, 12)
    assert (len(fleet), sum(worker.groups_in_flight for worker in fleet)) == (workers, 12)
    (job.folder / "open").touch()
    job.finish(launcher)
    assert job.trained_slots() == list(range(16))


class TestAStragglerUnderEachPolicyAndSeed:
    @pytest.fixture(scope="class")
    @classmethod
    def jobs(cls, new_job):
        with new_job() as waiting, new_job() as dropping:
            jobs = {"wait": waiting, "drop": dropping}
            for seed, (policy, job) in enumerate(jobs.items()):
                # Either is longer than a lease. Only the shorter is ever waited out.
                seconds = 4.5 if policy == "wait" else 30
                job.train(
                    *group_reward("slow_on_label", label="0", seconds=seconds),
                    *settings(f"staleness.on_straggler={policy}", "staleness.max_staleness=1"),
                    *settings("data.shuffle=false", "staleness.lease_s=3", "run.steps=6"),
                    *settings(f"run.seed={seed}"),
                )
            yield jobs

    @pytest.mark.parametrize("policy", ["wait", "drop"])
    def test_it_is_waited_for_or_dropped_but_never_trained_late(self, jobs, policy):
        job = jobs[policy]
        assert max(line["staleness_max"] for line in job.metrics()) <= 1
        assert len(set(job.trained_slots())) == 12
        assert (0 in job.trained_slots()) == (policy == "wait")

    def test_each_seed_draws_its_own_responses_from_the_same_weights_and_prompts(self, jobs):
        """That one seed repeats is shown by the run in which every service is killed."""
        first, other = (
            {(s["prompt"], *s["token_ids"]) for s in job.samples() if s["max_version"] == 0}
            for job in jobs.values()
        )
        assert {prompt for prompt, *_ in first} & {prompt for prompt, *_ in other}
        assert not first & other


def test_a_client_of_ones_own_scores_and_submits_groups_to_the_end(job, tiny):
    job.config = EXAMPLES / "own_client" / "config.toml"
    flags = settings(f"model.name={tiny.folder('llama')}", "run.steps=3")
    launcher = job.start("up", "--run-dir", job.run_dir, *flags)
    job.finish(job.spawn(job.run_dir, program=(sys.executable, job.config.with_name("client.py"))))
    job.finish(launcher)

    assert [line["step"] for line in job.metrics()] == [1, 2, 3]
    assert all(sample["reward"] == -len(sample["token_ids"]) for sample in job.samples())
    assert (job.run_dir / "final" / "model.safetensors").exists()
