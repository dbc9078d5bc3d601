"""Tries a reward on a real row, with made-up answers.

Such an answer may be one that the reward cannot read, and a service may be started only with the
run. So only a failure that has nothing to do with either counts against the reward.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rollmesh.errors import InputError
from rollmesh.generation.settings import Reward, RewardCall
from rollmesh.jsontext import to_json
from rollmesh.rewards.builtin import is_remote
from rollmesh.rewards.pool import RewardPool, describe_call
from rollmesh.rewards.results import CallFailed
from rollmesh.rewards.sample import RewardSample, SampleContext

_PATIENCE_S = 15.0

# From the texts of a group's answers to what a reward is given.
GroupMaker = Callable[[Sequence[str]], tuple[list[RewardSample], list[SampleContext]]]


def trial_answers(label: Any) -> list[str]:
    text = label if isinstance(label, str) and label else to_json(label)
    marked = f"<think>\nLet me see.\n</think>\n<answer>\\boxed{{{text}}}</answer>\n#### {text}"
    return [text, marked, "1", to_json({"answer": label})]


async def try_reward(
    pool: RewardPool,
    key: str,
    reward: Reward,
    make_group: GroupMaker,
    answers: list[str],
    group_size: int,
    place: str,
) -> list[str]:
    """Returns warnings, and raises `InputError` for a function that cannot work."""
    warnings = []
    timeout_s = min(reward.timeout_s or _PATIENCE_S, _PATIENCE_S)
    for call in reward.calls:
        size = group_size if call.mode == "group" else 1
        groups = [
            make_group([answers[(first + index) % len(answers)] for index in range(size)])
            for first in range(len(answers))
        ]
        failures = await _failures(pool, call, groups, timeout_s)
        if failures is None:
            continue
        about = f"{describe_call(key, call)}, tried on {place}"
        if len(failures) == len(groups) and _is_broken(failures):
            raise InputError(f"{about}: {failures[0]}")
        outcome = str(failures[-1]) if failures else "it returned None for every trial answer"
        warnings.append(f"{about}: {outcome}")
    return warnings


async def _failures(
    pool: RewardPool,
    call: RewardCall,
    groups: Sequence[tuple[list[RewardSample], list[SampleContext]]],
    timeout_s: float,
) -> list[CallFailed] | None:
    """None as soon as one answer gets a score."""
    failures = []
    for samples, contexts in groups:
        try:
            scores = await pool.call_once(call, samples, contexts, timeout_s)
        except CallFailed as failure:
            failures.append(failure)
            if is_remote(call.function) or failure.kind in ("timeout", "unreachable"):
                break
        else:
            if any(score.reward is not None for score in scores):
                return None
    return failures


def _is_broken(failures: Sequence[CallFailed]) -> bool:
    """An error that changes with the answer is about the answer."""
    kinds = {failure.kind for failure in failures}
    return kinds == {"result"} or (kinds == {"error"} and len(set(map(str, failures))) == 1)
