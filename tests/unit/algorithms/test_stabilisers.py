"""Stabilisers and passes in whole steps, GDPO against TRL, and the float32 head."""

import inspect
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from trl import GRPOTrainer
from trl.trainer.utils import nanstd

from rollmesh import AdvantageInput
from rollmesh.algorithms.advantages.gdpo import gdpo
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.models.lm_head import IdentityHead, LinearHead, ScaledHead
from rollmesh.models.prefix_tree import PrefixTree
from rollmesh_rollout.engines.torch.engine import make_engine
from rollmesh_trainer.batching.sequence import TrainSequence
from rollmesh_trainer.preflight.algorithm import dry_run_algorithm
from rollmesh_trainer.step import Step
from tests.support.training import (
    assert_same_gradient,
    naive_loss,
    naive_terms,
    sampled_groups,
    scored_samples,
    take_step,
    trainer,
)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100_000])
async def test_a_forked_episode_is_masked_and_weighed_whole_in_any_micro_batches(job, tiny, tokens):
    groups, model = await sampled_groups(tiny.folder("llama")), tiny.reference("llama")
    del groups[1:3]
    rows = groups[0].samples
    # Each row's episode, reward, and sum of log(policy / sampler). Alone, the first two would be
    # masked, and the third kept.
    script = [(0, 1, 0.9), (0, 1, -0.6), (1, 0, 0.0), (1, 0, -20.0), (2, 0.5, 0.1)]
    for row, (episode, reward, gap) in zip(rows, script, strict=True):
        row.episode, row.reward = episode, reward
        row.logprobs[:] = (np.array(row.logprobs) - gap / len(row.logprobs)).tolist()
    lengths = [len(row.logprobs) for row in rows]
    band = float(np.exp(0.31 / (lengths[0] + lengths[1])))
    kwargs = f"{{geometric_low={1 / band}, geometric_high={band}, negative_delta=0.1}}"
    config = job.load(
        'algorithm.stabilisers=["geometric_mask", "negative_mask", "sequence_weights"]',
        *(f"algorithm.kwargs={kwargs}", "algorithm.advantage=dr_grpo"),
        f"trainer.micro_batch_tokens={tokens}",
    )
    backend, worker_group = trainer(tiny.folder("llama"), config)
    step = Step(worker_group, config, groups)
    step.prepare()

    logprobs = [term[0] for term in naive_terms(model, groups)]
    # The flat group is skipped, and still counts in the denominator.
    (-0.5 * np.exp(0.3) * torch.cat(logprobs[:2]).sum() / sum(map(len, logprobs))).backward()
    assert_same_gradient(backend, model)
    shares = step.finish(0.0).loss_metrics
    assert shares["negative_mask_fraction"] == pytest.approx(sum(lengths[2:4]) / sum(lengths))
    assert shares["geometric_mask_fraction"] >= shares["negative_mask_fraction"]
    assert shares["sequence_weights_fraction"] == 0


@pytest.mark.gpu
async def test_gspo_takes_one_ratio_over_the_rows_of_a_forked_episode(job, tiny):
    groups, model = (await sampled_groups(tiny.folder("llama")))[:1], tiny.reference("llama")
    rows = groups[0].samples
    del rows[3:]
    # Each row's episode, reward and log(policy / sampler). Alone, the first would be clipped.
    for row, (episode, reward, gap) in zip(
        rows, [(0, 1, 0.3), (0, 1, -0.1), (1, 0, 0)], strict=True
    ):
        row.episode, row.reward = episode, reward
        row.logprobs[:] = (np.array(row.logprobs) - gap).tolist()
    sets = "loss=gspo", "advantage=dr_grpo", "clip_high=0.3"
    config = job.load(*(f"algorithm.{each}" for each in sets), "trainer.micro_batch_tokens=1")
    backend, worker_group = trainer(tiny.folder("llama"), config)
    Step(worker_group, config, groups).prepare()

    first, second, other = (term[0] for term in naive_terms(model, groups))
    ratio = np.exp(np.average([0.3, -0.1], weights=[len(first), len(second)]))
    assert ratio < 1.3
    loss = 0.5 * (other.sum() - ratio * (first.sum() + second.sum()))
    (loss / (len(first) + len(second) + len(other))).backward()
    assert_same_gradient(backend, model)


@pytest.mark.gpu
async def test_a_second_pass_is_clipped_against_the_policy_from_before_the_step(job, tiny):
    groups, model = await sampled_groups(tiny.folder("llama")), tiny.reference("llama")
    config = job.load("algorithm.passes_per_step=2", "optimizer.max_grad_norm=1e6")
    once, worker_group = trainer(tiny.folder("llama"), job.load("optimizer.max_grad_norm=1e6"))
    first = take_step(worker_group, job.load(), groups, 3e-3)
    backend, worker_group = trainer(tiny.folder("llama"), config)
    both = take_step(worker_group, config, groups, 3e-3)

    proximal = [term[0].detach() for term in naive_terms(model, groups)]
    for name, parameter in model.named_parameters():
        parameter.data.copy_(once.parameters[name])
    naive_loss(naive_terms(model, groups), proximal).backward()
    assert_same_gradient(backend, model)
    assert both.trained_tokens == 2 * first.trained_tokens
    assert first.clip_fraction == 0 < both.clip_fraction < 0.5 and both.loss_metrics == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (['stabilisers=["ice"]'], "must be 'dual_clip', 'icepop'"),
        (['stabilisers=["sequence_weights"]', "loss=ppo"], "only with decoupled_ppo, sapo"),
        (['stabilisers=["dual_clip"]', "loss=cispo"], "dual_clip does not go with"),
        (['stabilisers=["icepop"]', "kwargs.icepop_low=3"], "icepop_high must lie around 1"),
        (['stabilisers=["icepop"]', "kwargs.icepop_hi=3"], "did you mean .*icepop_high"),
        (["kwargs.dual_clip_ratio=3"], "unknown key algorithm.kwargs.dual_clip_ratio"),
        (["loss=dppo", "kwargs.dppo_delta=0"], "dppo_delta must be above 0"),
        (["advantage=gdpo", "kwargs.gdpo_weights.a=high"], "a number for each component"),
    ],
)
def test_a_setting_that_cannot_work_is_named(job, settings, message):
    with pytest.raises(InputError, match=message):
        dry_run_algorithm(job.load(*(f"algorithm.{setting}" for setting in settings)))


def gdpo_input(components, weights, rewards=None, failed=None):
    totals = [[sum(weights[k] * x for k, x in each.items()) for each in g] for g in components]
    return AdvantageInput(
        rewards=rewards or totals,
        lengths=[],
        components=components,
        reward_weights=weights,
        failed=failed or [[False] * len(group) for group in components],
    )


def test_gdpo_equals_trls_and_leaves_a_flat_group_at_exactly_zero():
    torch.manual_seed(0)
    scores, weights = torch.rand(12, 2), {"right": 2.0, "long": -0.5}
    scores[1, 0], scores[4:8, 1], scores[8:] = torch.nan, 0.3, 0.1
    # TRL has these lines in the middle of the method that generates.
    source = inspect.getsource(GRPOTrainer._generate_and_score_completions)
    start = source.index("        unscorable_mask = ")
    scope = {"torch": torch, "nanstd": nanstd, "rewards_per_func": scores, "device": "cpu"}
    scope["num_generations"], scope["self"] = (
        4,
        SimpleNamespace(
            multi_objective_aggregation="normalize_then_sum",
            reward_funcs=weights,
            reward_weights=torch.tensor([*weights.values()]),
        ),
    )
    exec(textwrap.dedent(source[start : source.index("        # Slice to keep", start)]), scope)

    components = [
        [{k: x for k, x in zip(weights, row, strict=True) if not np.isnan(x)} for row in group]
        for group in scores.view(3, 4, 2).tolist()
    ]
    output = gdpo(gdpo_input(components, weights))
    np.testing.assert_allclose(output.advantages, scope["advantages"].view(3, 4), atol=1e-3)
    assert output.advantages[2] == [0] * 4
    assert [*output.metrics.values()] == pytest.approx([1 / 3, 2 / 3])


def test_gdpo_counts_a_failure_and_a_score_that_is_no_part():
    weights = {"right": 1, "long": -1}
    parts = [[{"right": 1, "long": 5}, {"right": 1, "long": 5}, {"long": 0}]]
    ((good, _, bad),) = gdpo(gdpo_input(parts, weights, failed=[[False, False, True]])).advantages
    assert bad < 0 < good
    for known in (weights, {}):
        ((low, high),) = gdpo(gdpo_input([[{}, {}]], known, rewards=[[0, 3]])).advantages
        assert (low, high) == pytest.approx((-(0.5**0.5), 0.5**0.5), abs=1e-3)
    with pytest.raises(ValueError, match=r"none of the components \['long', 'right'\]"):
        gdpo(gdpo_input(parts, weights), gdpo_weights={"rihgt": 1})


def test_a_float32_head_multiplies_the_samplers_rounded_weights_exactly(monkeypatch):
    monkeypatch.setattr("rollmesh.models.lm_head._CAST_ROWS", 16)
    torch.manual_seed(0)
    weight, bias, states = torch.randn(50, 64), torch.randn(50), torch.randn(7, 64).bfloat16()
    exact = 2 * (states.double() @ weight.bfloat16().double().T + bias.bfloat16()).float()
    head, columns = ScaledHead(LinearHead(weight, bias), 2, None), torch.tensor([3, 40])
    with torch.autocast("cpu", torch.bfloat16):
        assert (head(states) - exact).abs().max() > 0.05
        torch.testing.assert_close(head.in_float32()(states), exact)
        torch.testing.assert_close(head.in_float32().restricted(columns)(states), exact[:, columns])
    with pytest.raises(InputError, match=r"model\.float32_head does not work with this model"):
        IdentityHead().in_float32()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen2", "bloom"])
async def test_one_key_gives_sampler_and_trainer_the_float32_head(job, tiny, kind, monkeypatch):
    """Fused and plain passes, with tied weights and without."""
    groups = await sampled_groups(tiny.folder("llama"))
    settings = f"model.name={tiny.folder(kind)}", "model.dtype=bfloat16"
    config, made = job.load(*settings, "model.float32_head=true"), []
    monkeypatch.setattr(
        "rollmesh_rollout.engines.torch.engine._make_runner",
        lambda causal_lm, *_: made.append(causal_lm),
    )
    monkeypatch.setattr("rollmesh_rollout.engines.torch.engine.Scheduler", lambda *_, **__: None)
    engine = make_engine(config, Tokenizer.of(config.model), 0)
    (causal_lm,), other = made, tiny.reference(kind, seed=1).bfloat16()
    for name, parameter in other.named_parameters():
        engine._engine_weights.load(name, parameter)
    with torch.no_grad():
        states = causal_lm.hidden_states(PrefixTree.of([np.arange(7, 20)]))
        exact = states.cpu().float() @ other.get_output_embeddings().weight.float().T
        torch.testing.assert_close(causal_lm.logits(states).cpu(), exact)

    sequences = [TrainSequence.of(*row, use_sampling_mask=True) for row in scored_samples(groups)]
    found = []
    for each in (config, job.load(*settings)):
        _, worker_group = trainer(tiny.folder(kind), each, torch.bfloat16)
        found.append(worker_group.compute_logprobs(sequences[:1])[sequences[0]])
        metrics = take_step(worker_group, each, groups[:1], 0.0)
        assert metrics.grad_norm > 0
    assert 0 < abs(found[0] - found[1]).max() < 0.1
