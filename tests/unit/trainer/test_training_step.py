"""The trainer's numbers, against a naive padded implementation on plain transformers."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from rollmesh.config.sections.optimizer import OptimizerSection
from rollmesh_trainer.batching.sequence import TrainSequence
from rollmesh_trainer.checkpoint.manager import Checkpoints
from rollmesh_trainer.monitoring.run_logger import sample_ages
from rollmesh_trainer.optim.lr_scheduler import learning_rate
from rollmesh_trainer.step import Step
from tests.support.models import PACKED, UNPACKED
from tests.support.training import (
    NO_MASK,
    assert_same_gradient,
    naive_loss,
    naive_terms,
    sampled_groups,
    trainer,
)

pytestmark = pytest.mark.gpu


def assert_step_is_naive(folder, model, config, groups, **options):
    backend, worker_group = trainer(folder, config)
    step = Step(worker_group, config, groups)
    step.prepare()
    model.zero_grad()
    expected = naive_loss(naive_terms(model, groups), **options)
    expected.backward()
    assert_same_gradient(backend, model)

    metrics = step.finish(0.0)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert metrics.loss == pytest.approx(expected.item(), abs=1e-5)
    assert metrics.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    return metrics


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("kind", PACKED + UNPACKED)
async def test_loss_and_gradient_are_naive_at_any_micro_batch_size(job, tiny, kind, masked):
    # Other weights sampled them, so the behaviour weights differ from 1, and some are capped.
    groups = await sampled_groups(tiny.folder(kind, seed=1), masked)
    for tokens in (1, 60, 100_000) if kind in PACKED else (100_000,):
        config = job.load(f"trainer.micro_batch_tokens={tokens}", **({} if masked else NO_MASK))
        assert_step_is_naive(tiny.folder(kind), tiny.reference(kind), config, groups)


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("algorithm.behaviour_weight_cap=0.6", {"cap": 0.6}),
        ("algorithm.loss_normalization=sequence", {"normalization": "sequence"}),
        ("algorithm.loss_normalization=constant", {"normalization": "constant"}),
    ],
)
async def test_each_loss_key_reaches_the_loss(job, tiny, setting, options):
    groups = await sampled_groups(tiny.folder("llama", seed=1))
    model = tiny.reference("llama")
    metrics = assert_step_is_naive(
        tiny.folder("llama"), model, job.load(setting), groups, **options
    )
    assert metrics.loss != pytest.approx(naive_loss(naive_terms(model, groups)).item(), abs=1e-4)


@pytest.mark.parametrize("normalization", ["token", "sequence", "constant"])
async def test_an_episode_weighs_the_same_however_it_is_split_into_samples(
    job, tiny, normalization
):
    whole, *_ = await sampled_groups(tiny.folder("llama", seed=1), masked=False)
    split = deepcopy(whole)
    first = max(
        split.samples, key=lambda sample: (sample.HasField("reward"), len(sample.token_ids))
    )
    first.episode = 0
    second = split.samples.add()
    second.CopyFrom(first)
    first.loss_mask[1:] = [False] * (len(first.token_ids) - 1)
    second.loss_mask[0] = False

    config = job.load(f"algorithm.loss_normalization={normalization}", **NO_MASK)
    (backend, worker_group), model = trainer(tiny.folder("llama"), config), tiny.reference("llama")
    Step(worker_group, config, [split]).prepare()
    naive_loss(naive_terms(model, [whole]), normalization=normalization).backward()
    assert_same_gradient(backend, model)
    assert sample_ages(3, [split]) == sample_ages(3, [whole])


async def test_skipping_flat_groups_changes_only_the_work(job, tiny):
    groups = await sampled_groups(tiny.folder("llama", seed=1), length=100)
    skipping, computing = (
        assert_step_is_naive(tiny.folder("llama"), tiny.reference("llama"), config, groups)
        for config in (job.load(), job.load("trainer.skip_flat_groups=false"))
    )
    tokens = [sum(len(s.token_ids) for s in g.samples if s.HasField("reward")) for g in groups]
    assert (skipping.trained_tokens, computing.trained_tokens) == (sum(tokens[:2]), sum(tokens))
    assert computing.trained_tokens > 256, "the log-probabilities should take several chunks"


async def test_tokens_outside_the_loss_mask_are_context_only(job, tiny):
    groups = await sampled_groups(tiny.folder("llama", seed=1), masked=False)
    for sample in groups[0].samples:
        sample.loss_mask[1:] = [place % 3 == 0 for place in range(1, len(sample.token_ids))]
    config = job.load(**NO_MASK)
    assert_step_is_naive(tiny.folder("llama"), tiny.reference("llama"), config, groups)


async def test_a_later_update_clips_against_the_weights_before_the_step(job, tiny):
    first, second, *_ = await sampled_groups(tiny.folder("llama"))
    config = job.load(
        "algorithm.updates_per_step=2",
        "algorithm.clip_low=0.05",
        "algorithm.clip_high=0.1",
        "optimizer.max_grad_norm=1e6",
    )
    backend, worker_group = trainer(tiny.folder("llama"), config)
    step = Step(worker_group, config, [first, second])
    step.prepare()
    step.finish(3e-3)

    model = tiny.reference("llama")
    proximal = [term[0].detach() for term in naive_terms(model, [second])]
    naive_loss(naive_terms(model, [first])).backward()
    torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0).step()
    model.zero_grad()
    terms = naive_terms(model, [second])
    clipped = naive_loss(terms, proximal, low=0.05, high=0.1)
    clipped.backward()
    assert_same_gradient(backend, model, tolerance=2e-3)
    assert clipped.item() != pytest.approx(naive_loss(terms, proximal).item(), abs=1e-3)


async def test_the_optimizer_is_adamw_with_clipping_and_a_flat_batch_is_a_step(job, tiny):
    groups = await sampled_groups(tiny.folder("llama"))
    config = job.load("optimizer.weight_decay=0.5", "optimizer.max_grad_norm=0.01")
    backend, worker_group = trainer(tiny.folder("llama"), config)
    model = tiny.reference("llama")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.5)

    for batch in (groups, groups[3:], groups):
        step = Step(worker_group, config, batch)
        step.prepare()
        # The same gradient on both sides: Adam magnifies rounding in the smallest entries.
        for name, parameter in model.named_parameters():
            parameter.grad = backend.parameters[name].grad.to("cpu", copy=True)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        metrics = step.finish(1e-2)
        assert (metrics.grad_norm == 0) == (len(batch) == 1)
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(backend.parameters[name].cpu(), parameter)


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
async def test_the_importance_ratio_is_one_on_the_samplers_own_weights(job, tiny, kind, masked):
    groups = await sampled_groups(tiny.folder(kind), masked)
    _, worker_group = trainer(tiny.folder(kind), job.load())
    sequences = [
        TrainSequence.of(g, sample, use_sampling_mask=masked)
        for g in groups
        for sample in g.samples
    ]

    def largest_gap(sequences):
        computed = worker_group.compute_logprobs(sequences).items()
        return max(abs(logprobs - s.behaviour_logprobs).max() for s, logprobs in computed)

    assert largest_gap(sequences) < 1e-4
    assert largest_gap([replace(s, temperature=1.0) for s in sequences]) > 0.1


async def test_bfloat16_computes_close_to_the_sampler_and_keeps_float32_masters(job, tiny):
    groups = await sampled_groups(tiny.folder("llama"), dtype=torch.bfloat16)
    backend, worker_group = trainer(tiny.folder("llama"), job.load(), torch.bfloat16)
    step = Step(worker_group, job.load(), groups)
    step.prepare()

    assert 1e-4 < step.finish(1e-3).logprob_gap < 0.1
    assert {parameter.dtype for parameter in backend.parameters.values()} == {torch.float32}
    assert {tensor.dtype for tensor in worker_group.manifest().tensors} == {"bfloat16"}


async def test_a_checkpoint_continues_exactly_and_a_non_finite_gradient_leaves_no_trace(job, tiny):
    groups = await sampled_groups(tiny.folder("llama"))
    config = job.load()

    def take_step(worker_group, spoil=lambda: None):
        step = Step(worker_group, config, groups)
        step.prepare()
        spoil()
        return step.finish(1e-2)

    backend, worker_group = trainer(tiny.folder("llama"), config)
    take_step(worker_group)
    checkpoints = Checkpoints(job.run_dir, worker_group, config.trainer)
    checkpoints.save(1)
    spoiled = take_step(
        worker_group, lambda: backend.parameters["model.norm.weight"].grad.fill_(math.nan)
    )
    take_step(worker_group)

    restored_backend, restored = trainer(tiny.folder("llama"), config)
    Checkpoints(job.run_dir, restored, config.trainer).load()
    take_step(restored)

    assert (spoiled.skipped_updates, spoiled.grad_norm) == (1, None)
    for name, parameter in backend.parameters.items():
        assert torch.equal(restored_backend.parameters[name], parameter)
    checkpoints.save(2)
    checkpoints.save(3)
    checkpoints.remove_surplus(None)
    assert {path.name for path in job.run_dir.iterdir()} == {"step-2", "step-3"}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.5, 1, 0.5]),
        ("cosine", [1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
    ],
)
def test_schedules_warm_up_and_never_reach_zero(schedule, expected):
    optimizer = OptimizerSection(lr=2.0, schedule=schedule, warmup_steps=2)
    assert [learning_rate(optimizer, step, 6) for step in range(1, 7)] == pytest.approx(expected)
