"""Each advantage against hand-worked cases, and each loss against TRL's."""

import itertools
import math
import statistics
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from trl import GRPOTrainer

from rollmesh import LossInput
from rollmesh.v1 import Group, Sample
from rollmesh_driver.pass_at_k import pass_at_k
from rollmesh_trainer.algorithms.advantages import ADVANTAGES, group_advantages, whiten
from rollmesh_trainer.algorithms.logprobs import Against, Scores
from rollmesh_trainer.algorithms.losses import LOSSES, sampled_kl
from rollmesh_trainer.algorithms.objective import share_of_loss
from rollmesh_trainer.batching.sequence import TrainSequence

LENGTHS = [8, 1, 5, 3, 7, 6]
MASK = torch.arange(8) < torch.tensor(LENGTHS)[:, None]
REWARD_ADVANTAGES = [1.0, -0.5, 2.0, -1.5, 0.0, -0.7]
NO_MASK = ["sampling.top_k", "sampling.top_p"]


def group_of(*samples):
    return Group(samples=[Sample(**fields) for fields in samples])


def advantages(name, *samples):
    return group_advantages(group_of(*samples), ADVANTAGES[name])


@pytest.mark.parametrize(
    ("name", "high"), [("grpo", 1 / math.sqrt(3)), ("dr_grpo", 1 / 3), ("rloo", 1 - (0 + 1) / 2)]
)
def test_advantages_follow_hand_worked_cases(name, high):
    assert advantages(name, {"reward": 1}, {}, {"reward": 0}, {"reward": 1}) == pytest.approx(
        [high, None, -2 * high, high], abs=1e-5
    )
    assert advantages(name, {}, {}) == [None, None]
    assert advantages(name, {"reward": 3}) == [0]
    assert advantages(name, *[{"reward": 0.1}] * 3) == [0, 0, 0]


def test_an_episode_counts_once_however_many_rows_it_has():
    forked = [{"reward": 1, "episode": 0}] * 3 + [{"reward": 0, "episode": 1}]
    half = 0.5 / statistics.stdev([0, 1])
    assert advantages("grpo", *forked) == pytest.approx([half, half, half, -half], abs=1e-5)


def test_reinforce_pp_whitens_over_the_batchs_tokens_so_a_flat_group_is_not_zero():
    def sample(reward, length):
        return {"reward": reward, "loss_mask": [True] * length + [False]}

    groups = [
        group_of(sample(1, 3), sample(0, 1), {"loss_mask": [True] * 9}),
        group_of(sample(2, 2), sample(2, 1)),
    ]
    centred = [group_advantages(group, ADVANTAGES["reinforce_pp"]) for group in groups]
    tokens = torch.tensor([0.5, 0.5, 0.5, -0.5, 0, 0, 0])
    expected = ((tokens - tokens.mean()) / (tokens.var() + 1e-8).sqrt()).tolist()
    first, second = whiten(groups, centred)
    assert first == pytest.approx([expected[0], expected[3], None])
    assert second == pytest.approx([expected[4], expected[6]]) and second[0] < 0
    assert whiten(groups[1:], centred[1:]) == [[0, 0]]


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


def trl_loss(logprobs, entropies, inputs, **settings):
    """TRL's own loss function, on a stand-in for its trainer."""
    defaults = {
        "aux_loss_enabled": False,
        "top_entropy_quantile": 1.0,
        "use_vllm": False,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_min": None,
        "off_policy_mask_threshold": None,
        "importance_sampling_level": "token",
        "loss_type": "dapo",
        "beta": 0.0,
        "epsilon_low": 0.2,
        "epsilon_high": 0.28,
        "max_completion_length": 8,
        "use_adaptive_entropy": False,
        "_entropy_bonus_enabled": "entropy_coef" in settings,
        "_metrics": defaultdict(lambda: defaultdict(list)),
        "_get_per_token_logps_and_entropies": lambda *_, **__: (logprobs, entropies, None),
        "args": SimpleNamespace(delta=None, use_bias_correction_kl=True),
        "model": SimpleNamespace(training=False),
        "accelerator": SimpleNamespace(
            device="cpu", num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x
        ),
    }
    ids = MASK.long()
    common = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], ids)
    common |= {"advantages": torch.tensor(REWARD_ADVANTAGES), "num_items_in_batch": MASK.sum()}
    return GRPOTrainer._compute_loss(SimpleNamespace(**defaults | settings), None, common | inputs)


DECOUPLED = {"use_vllm": True, "vllm_importance_sampling_clip_max": 1.3}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, DECOUPLED),
        ({"loss": "ppo"}, {}),
        ({"loss": "gspo"}, {"importance_sampling_level": "sequence"}),
        # TRL has no lower bound, and its `epsilon_high` is the upper bound itself.
        ({"loss": "cispo", "clip_low": 1}, {"loss_type": "cispo", "epsilon_high": 1.28}),
        ({"kl_loss_coef": 0.3, "kl_estimator": "k3"}, DECOUPLED | {"beta": 0.3}),
        ({"entropy_coef": 0.1}, DECOUPLED | {"entropy_coef": 0.1}),
    ],
)
def test_each_loss_equals_trls_in_value_and_gradient(job, ours, theirs):
    keys = {"clip_high": 0.28, "behaviour_weight_cap": 1.3} | ours
    config = job.load(*(f"algorithm.{key}={value}" for key, value in keys.items()), unset=NO_MASK)
    torch.manual_seed(0)
    logprobs = (-3 * torch.rand(MASK.shape)).requires_grad_()
    entropies = torch.rand(MASK.shape, requires_grad=True)
    proximal, behaviour, reference = logprobs.detach() + 0.5 * torch.randn(3, *MASK.shape)

    def row(index, length):
        unused = np.zeros(length, np.int64)
        return TrainSequence(
            *(unused, unused, unused, behaviour[index, :length].numpy(), None, None, 1.0),
            advantage=REWARD_ADVANTAGES[index],
            loss_share=1 / sum(LENGTHS),
            proximal_logprobs=proximal[index, :length].numpy(),
        )

    against = {"reference": Against(None, reference[MASK])} if "beta" in theirs else {}
    scores = Scores(logprobs[MASK], entropies[MASK], against)
    rows = [row(*pair) for pair in enumerate(LENGTHS)]
    loss, _ = share_of_loss(rows, scores, LOSSES[config.algorithm.loss], config)
    inputs = {
        "old_per_token_logps": proximal if theirs.get("use_vllm") else behaviour,
        "sampling_per_token_logps": behaviour,
        "ref_per_token_logps": reference,
    }
    expected = trl_loss(logprobs, entropies, inputs, **theirs)

    torch.testing.assert_close(loss, expected)
    got, wanted = (
        torch.autograd.grad(each, [logprobs, entropies], materialize_grads=True)
        for each in (loss, expected)
    )
    torch.testing.assert_close(got, wanted)


def loss_input(logprobs, proximal, behaviour):
    count = len(logprobs)
    return LossInput(
        logprobs, proximal, behaviour, -torch.ones(count), torch.arange(count), 0.2, 0.2, 2.0
    )


def test_cispo_clips_its_weight_from_below_too():
    logprobs = torch.tensor([-2.0, -1.0, -0.1], requires_grad=True)
    LOSSES["cispo"](loss_input(logprobs, logprobs.detach(), -torch.ones(3))).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([0.8, 1.0, 1.2])


@pytest.mark.parametrize("name", LOSSES)
def test_a_log_ratio_of_100_gives_a_finite_gradient(name):
    logprobs = torch.tensor([0.0, 0.0, -100.0], requires_grad=True)
    proximal, behaviour = torch.tensor([-100.0, 0.0, 0.0]), torch.tensor([0.0, -100.0, 0.0])
    losses = LOSSES[name](loss_input(logprobs, proximal, behaviour))
    losses = losses + sampled_kl("k3", logprobs, proximal, behaviour)
    losses.sum().backward()
    assert losses.isfinite().all() and logprobs.grad.isfinite().all() and logprobs.grad.any()


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_each_sampled_estimator_has_on_average_the_gradient_of_the_exact_kl(estimator):
    torch.manual_seed(0)
    logits = torch.randn(12, requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.randn(12).log_softmax(0)
    exact = (policy.exp() * (policy - reference)).sum()
    estimates = sampled_kl(estimator, policy, policy.detach(), reference)
    mean = (policy.detach().exp() * estimates).sum()

    gradients = [torch.autograd.grad(kl, logits, retain_graph=True) for kl in (mean, exact)]
    torch.testing.assert_close(*gradients)
    if estimator == "k2":
        torch.testing.assert_close(estimates, (policy - reference) ** 2 / 2)
    else:
        torch.testing.assert_close(mean, exact)
