"""The collapse check, on made-up metrics."""

import random

import pytest

from rollmesh_trainer.checks.collapse import WINDOW_STEPS, CollapseMonitor


def watch(phases, groups=4, is_shuffled=True, seed=0):
    """Feeds the monitor steps of rewards of 0 or 1. A phase has its steps, its chance and more."""
    rng, monitor, step = random.Random(seed), CollapseMonitor(groups, is_shuffled=is_shuffled), 0
    for steps, chance, changes in phases:
        for _ in range(steps):
            step += 1
            # The noisiest case: a group's samples all agree.
            reward = sum(rng.random() < chance for _ in range(groups)) / groups
            record = {"step": step, "reward": reward, "reward_std": (reward - reward**2) ** 0.5}
            record |= {"sampler_entropy": 0.6, "response_length": 200, "truncated_fraction": 0.1}
            monitor.observe(record | {"skipped_updates": 0, "staleness_max": 1} | changes)
            if monitor.cause:
                return step, monitor
    return None, monitor


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sampler_entropy": 0.01}, "entropy went from 0.60 to"),
        ({"sampler_entropy": 5.0}, "entropy went from 0.60 to"),
        ({"truncated_fraction": 1.0}, "cut off"),
        ({"response_length": 2}, "shrank"),
        ({"logprob_gap": 3.0}, "moved abruptly"),
    ],
)
def test_a_lasting_fall_with_a_changed_policy_is_a_collapse(changes, words):
    for seed in range(20):
        phases = [(20, 0.2, {}), (30, 0.8, {}), (30, 0.0, changes)]
        step, monitor = watch(phases, groups=8, seed=seed)
        assert 50 < step <= 50 + WINDOW_STEPS and words in monitor.cause
        assert 20 <= monitor.sound_version <= 50


GIBBERISH = {"sampler_entropy": 9.0, "truncated_fraction": 1.0}


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_a_reward_that_is_gone_after_an_abrupt_step_stops_the_run_within_three(is_shuffled):
    step, monitor = watch([(1, 0.6, {"update_gap": 10}), (40, 0.0, {})], 16, is_shuffled)
    assert step == 4 and monitor.sound_version == 0


def test_a_low_reward_that_gives_way_to_gibberish_is_a_collapse_though_noise_could_hide_it():
    for seed in range(20):
        step, monitor = watch([(20, 0.3, {}), (40, 0.005, GIBBERISH)], groups=4, seed=seed)
        assert 20 < step <= 20 + 2 * WINDOW_STEPS and monitor.sound_version <= 20


CALM = {"sampler_entropy": 0.001}


@pytest.mark.parametrize(
    ("phases", "is_shuffled"),
    [
        pytest.param([(20, 0.3, {}), (200, 1.0, CALM)], True, id="mastered"),
        pytest.param([(1, 1.0, {}), (200, 1.0, CALM)], True, id="mastered from the start"),
        pytest.param([(20, 0.5, {}), (400, 0.5, CALM)], True, id="noise, as entropy falls"),
        pytest.param([(200, 0.01, {})], True, id="a rare reward"),
        pytest.param([(40, 0.9, {}), (40, 0.0, {})], True, id="the reward gets stricter"),
        pytest.param([(40, 0.9, {}), (2, 0.0, CALM), (40, 0.9, CALM)], True, id="a dip"),
        pytest.param(
            [(20, 0.9, {}), (40, 0.3, CALM | {"response_length": 5})], False, id="another source"
        ),
        pytest.param(
            [(40, 1.0, CALM), (40, 0.0, {"sampler_entropy": 2, "truncated_fraction": 1})],
            False,
            id="a curriculum",
        ),
    ],
)
def test_these_are_no_collapse(phases, is_shuffled):
    for seed in range(10):
        step, monitor = watch(phases, groups=16, is_shuffled=is_shuffled, seed=seed)
        assert step is None, monitor.cause
