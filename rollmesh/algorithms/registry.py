"""The built-in advantage estimators and policy losses, by their names in the config.

To add one, write its file in `advantages/` or `losses/` and give it a line here. Entries are
"module:function" strings, so that a config is validated without importing torch.
"""

from dataclasses import dataclass

_ADVANTAGES = "rollmesh.algorithms.advantages"
_LOSSES = "rollmesh.algorithms.losses"


@dataclass(frozen=True)
class LossSpec:
    """A built-in policy loss."""

    function: str
    # Whether it is 0, with no gradient, at an advantage of 0. Only then are flat groups skipped.
    vanishes_at_zero: bool


ADVANTAGES: dict[str, str] = {
    "grpo": f"{_ADVANTAGES}.grpo:grpo",
    "dr_grpo": f"{_ADVANTAGES}.dr_grpo:dr_grpo",
    "rloo": f"{_ADVANTAGES}.rloo:rloo",
    "reinforce_pp": f"{_ADVANTAGES}.reinforce_pp:reinforce_pp",
}

LOSSES: dict[str, LossSpec] = {
    "decoupled_ppo": LossSpec(f"{_LOSSES}.decoupled_ppo:decoupled_ppo", vanishes_at_zero=True),
    "ppo": LossSpec(f"{_LOSSES}.ppo:ppo", vanishes_at_zero=True),
    "gspo": LossSpec(f"{_LOSSES}.gspo:gspo", vanishes_at_zero=True),
    "cispo": LossSpec(f"{_LOSSES}.cispo:cispo", vanishes_at_zero=True),
}
