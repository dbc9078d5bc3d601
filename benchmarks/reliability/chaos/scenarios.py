"""The runs, and the faults that each gets. A fault that costs a start of torch is rarer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from benchmarks.reliability.chaos import faults as f
from benchmarks.reliability.chaos.meshes import Mesh, ProxiedMesh

_SGLANG = Path(__file__).parents[3] / ".venv-sglang/bin/python"
_SMALL = ("staleness", "router", "driver")
_SERVICES = (*_SMALL, "rollout", "trainer")

_COMMON_SETTINGS = (
    "staleness.max_staleness=3",
    "staleness.lookahead=2",
    "staleness.lease_s=2",
    "algorithm.drop_flat_groups=true",
    "reward.timeout_s=2",
    "trainer.checkpoint_every=15",
)
# At this rate few words change in a step, so that versions travel as deltas.
_OVER_GRPC = ("weights.transport=grpc", "optimizer.lr=1e-9")

_REWARDS = [f.break_reward("hang"), f.break_reward("crash")]
_FREEZES = [f.freeze(kind, f.service(kind)) for kind in _SERVICES]
_LOST_REPLIES = [f.lose_reply(*call) for call in (*f.CALLS.items(), ("Generate", "rollout"))]
_CORRUPTIONS = [f.corrupt_weights("delta"), f.corrupt_weights("chunk")]
_PARTITIONS = [f.partition("silent"), f.partition("reset")]
_SECOND_RANK = f.descendant("trainer", "serve")
_SCHEDULER = f.descendant("rollout", "scheduler")


@dataclass(frozen=True)
class Scenario:
    """One run: how its mesh is started, its config overrides, and its faults."""

    mesh: type[Mesh]
    settings: tuple[str, ...]
    faults: list[f.Fault]

    def make_mesh(self, config: Path, sets: Sequence[str]) -> Mesh:
        reward = f"reward.kwargs={{fault_folder={json.dumps(str(config.parent))},pause_s=0.03}}"
        return self.mesh(config, [*_COMMON_SETTINGS, reward, *self.settings, *sets])

    def with_each_fault_once(self) -> Self:
        return replace(self, faults=list(dict.fromkeys(self.faults)))


SCENARIOS = {
    "kills": Scenario(
        Mesh,
        (),
        [
            *[f.kill(kind) for kind in _SMALL] * 6,
            *[f.kill("rollout"), f.kill("trainer"), f.kill_two()] * 2,
            *[f.kill_everything()] * 2,
        ],
    ),
    "freezes": Scenario(
        Mesh,
        ("staleness.on_straggler=drop",),
        [
            *_FREEZES * 3,
            *_REWARDS * 10,
            *[f.kill(kind) for kind in _SMALL],
            f.freeze("rollout", f.service("rollout"), f.LONG_S),
            f.freeze_for_good("router", f.service("router")),
        ],
    ),
    "network": Scenario(
        ProxiedMesh,
        # The third worker gets its weights from the first.
        (*_OVER_GRPC, "rollout.workers=3"),
        [
            *_LOST_REPLIES * 6,
            *_CORRUPTIONS * 6,
            *_PARTITIONS * 8,
            f.partition("silent", f.LONG_S),
        ],
    ),
    "cutoff": Scenario(ProxiedMesh, _OVER_GRPC, [f.cut_off_for_good("trainer")]),
    "ranks": Scenario(
        Mesh,
        ("trainer.ranks=2",),
        [
            *[f.kill_part("the second rank", _SECOND_RANK)] * 2,
            *[f.freeze("the second rank", _SECOND_RANK)] * 3,
            f.freeze_for_good("the second rank", _SECOND_RANK),
            f.kill("trainer"),
            f.kill("staleness"),
        ],
    ),
    "sglang": Scenario(
        Mesh,
        (
            "rollout.workers=1",
            "rollout.engine=sglang",
            f"rollout.engine_python={_SGLANG}",
            "rollout.engine_timeout_s=15",
        ),
        [
            f.kill_part("SGLang's server", f.descendant("rollout", "launch.py")),
            *[f.freeze("SGLang's scheduler", _SCHEDULER)] * 2,
            f.freeze_for_good("SGLang's scheduler", _SCHEDULER),
            *[f.kill(kind) for kind in ("staleness", "router", "trainer")],
        ],
    ),
}
# For CI: one start of the mesh, and every cheap kind of fault.
SHORT = Scenario(
    ProxiedMesh,
    (*_OVER_GRPC, "staleness.max_staleness=1", "staleness.lookahead=1"),
    [
        *[
            f.lose_reply(call, f.CALLS[call])
            for call in ("Acquire", "CommitTokens", "Publish", "Submit")
        ],
        *_CORRUPTIONS,
        *_PARTITIONS,
        *_REWARDS,
        f.freeze("driver", f.service("driver")),
        f.kill("staleness"),
        f.kill("router"),
    ],
)
