"""The keys of `[agent]`, and of an evaluation's agent."""

import pytest

from rollmesh.config.resume import require_resumable
from rollmesh.errors import InputError

SETTINGS = (
    "agent.function=agents.py:unruly",
    "agent.max_turns=6",
    "sampling.max_new_tokens=30",
    "reward.function=agents.py:rank",
    "reward.mode=group",
)


def test_an_evaluation_runs_the_runs_agent_unless_it_names_its_own(job):
    unscored = "eval.heldout.reward.function=none"
    config = job.load(*SETTINGS, unscored)
    assert (config.eval[0].agent.max_turns, list(config.rewards)) == (6, ["reward"])
    own = job.load(*SETTINGS, "eval.heldout.agent.function=other.py:run").eval[0].agent
    assert (own.function, own.max_turns) == ("other.py:run", 16)
    with pytest.raises(InputError, match="must name a reward"):
        job.load(*SETTINGS, unscored, "eval.heldout.agent.function=none")
    require_resumable(config, job.load(*SETTINGS, "agent.timeout_s=5"))
    for change, message in (("max_turns=2", "max_turns was 6"), ("function=none", "nor remove")):
        with pytest.raises(InputError, match=message):
            require_resumable(config, job.load(*SETTINGS, f"agent.{change}"))
