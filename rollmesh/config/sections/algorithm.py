"""The keys of `[algorithm]` and `[teacher]`, and which of them go together."""

import difflib
from typing import Literal

from pydantic import Field

from rollmesh.config.types import Count, Text
from rollmesh.errors import InputError
from rollmesh.generation.settings import Frozen, Sampling

ADVANTAGES = ("grpo", "dr_grpo", "rloo", "reinforce_pp")
LOSSES = ("decoupled_ppo", "ppo", "gspo", "cispo")
TEACHER_KEY_VARIABLE = "ROLLMESH_TEACHER_KEY"


class AlgorithmSection(Frozen):
    advantage: Text = ADVANTAGES[0]
    loss: Text = LOSSES[0]
    clip_low: float = Field(default=0.2, ge=0, le=1)
    clip_high: float = Field(default=0.2, ge=0)
    behaviour_weight_cap: float = Field(default=2.0, gt=0)
    updates_per_step: Count = 1
    loss_normalization: Literal["token", "sequence", "constant"] = "token"
    kl_loss_coef: float = Field(default=0.0, ge=0)
    kl_estimator: Literal["exact", "k1", "k2", "k3"] = "exact"
    entropy_coef: float = Field(default=0.0, ge=0)
    drop_flat_groups: bool = False
    routing_replay: bool = False


class TeacherSection(Frozen):
    name: Text | None = None
    url: Text | None = None
    coef: float = Field(default=1.0, gt=0)


def check_algorithm(algorithm: AlgorithmSection, sampling: Sampling, groups_per_step: int) -> None:
    _require_function("advantage", algorithm.advantage, ADVANTAGES)
    _require_function("loss", algorithm.loss, LOSSES)
    if algorithm.updates_per_step > groups_per_step:
        raise InputError(
            "algorithm.updates_per_step may not exceed run.groups_per_step: "
            "each update takes a share of the step's groups"
        )
    if algorithm.kl_loss_coef and algorithm.kl_estimator != "exact":
        key = f'algorithm.kl_estimator = "{algorithm.kl_estimator}"'
        _refuse_truncation(sampling, key, 'kl_estimator = "exact"')


def check_teacher(teacher: TeacherSection, sampling: Sampling) -> None:
    if (teacher.name is None) == (teacher.url is None):
        raise InputError("[teacher] needs exactly one of teacher.name and teacher.url")
    if teacher.url:
        _refuse_truncation(sampling, "a remote teacher (teacher.url)", "a local teacher.name")
        if sampling.temperature != 1:
            raise InputError(
                "teacher.url needs sampling.temperature = 1, since a server scores given tokens "
                "at no other; a local teacher.name works at any"
            )


def _refuse_truncation(sampling: Sampling, estimator: str, exact: str) -> None:
    for name in sampling.truncations:
        raise InputError(
            f"{estimator} sees only the sampled token, so the truncation by sampling.{name} "
            f"would bias it; use {exact}, or do not truncate"
        )


def _require_function(key: str, name: str, built_ins: tuple[str, ...]) -> None:
    if name not in built_ins and ":" not in name:
        nearby = difflib.get_close_matches(name.lower(), built_ins, n=1)
        raise InputError(
            f"algorithm.{key} must be {', '.join(built_ins)}, 'file.py:name' or "
            f"'package.module:name'; got {name!r}"
            + "".join(f"; did you mean {near!r}?" for near in nearby)
        )
