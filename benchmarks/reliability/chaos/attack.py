"""One run under attack: strike, wait until it has recovered, and at the end finish and audit it."""

import asyncio
import json
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from benchmarks.common.harness import ROLLMESH
from benchmarks.reliability.chaos.faults import Fault
from benchmarks.reliability.chaos.meshes import PATIENCE_S, Failure, Mesh
from benchmarks.reliability.chaos.scenarios import COMMON_SETTINGS, Scenario
from rollmesh.runs.jsonl import read_jsonl

NO_FAULT = "no fault"
_TRIES = 3
_LAST_STEPS = 8


@dataclass(frozen=True)
class Recovery:
    """Seconds from the end of a fault."""

    kind: str
    training_s: float
    whole_s: float


@dataclass
class Outcome:
    recoveries: list[Recovery] = field(default_factory=list)
    # The same measurement with no fault before it, to compare with.
    calm: list[Recovery] = field(default_factory=list)
    missed: int = 0
    abandoned_slots: int = 0
    audit: dict[str, int] = field(default_factory=dict)


async def attack(scenario: Scenario, config: Path, seed: str, sets: Sequence[str]) -> Outcome:
    chance, outcome = Random(seed), Outcome()
    orders = f"reward.kwargs={{orders={json.dumps(str(config.parent))},pause_s=0.03}}"
    mesh = scenario.mesh(config, [*COMMON_SETTINGS, orders, *scenario.settings, *sets])
    try:
        await mesh.start()
        await _recover(mesh, "the start")
        outcome.calm.append(await _recover(mesh, NO_FAULT))
        for fault in chance.sample(scenario.faults, len(scenario.faults)):
            # A generator of its own, so that a second try does not change the later faults.
            await _strike(mesh, fault, Random(chance.random()), outcome)
        status = await mesh.status()
        outcome.abandoned_slots = status.abandoned_slots if status else 0
        await mesh.kill_everything()
        await _finish(mesh)
    finally:
        await mesh.close()
    outcome.audit = _audit(mesh)
    return outcome


async def _strike(mesh: Mesh, fault: Fault, chance: Random, outcome: Outcome) -> None:
    for _ in range(_TRIES):
        # So that it falls anywhere in a step.
        await asyncio.sleep(chance.uniform(0, 0.2))
        has_struck = await fault.strike(mesh, chance)
        recovery = await _recover(mesh, fault.kind)
        if has_struck:
            print(
                f"{recovery.training_s:6.1f} s {recovery.whole_s:6.1f} s  {fault.kind}", flush=True
            )
            outcome.recoveries.append(recovery)
            return
        outcome.missed += 1
    raise Failure(f"{_TRIES} tries of {fault.kind!r} struck nothing")


async def _recover(mesh: Mesh, kind: str) -> Recovery:
    """Training has recovered once it is past all that was granted before the fault ended."""
    began, staleness = time.monotonic(), mesh.config.staleness
    steps = max(staleness.max_staleness + 1, staleness.lookahead + 2)
    goal: int | None = None
    seconds: dict[str, float] = {}

    async def has_recovered() -> bool:
        nonlocal goal
        if status := await mesh.status():
            goal = goal or status.run.weights.version + steps
            if status.run.weights.version >= goal:
                seconds.setdefault("training", time.monotonic() - began)
        # A mesh can look whole before it has noticed the fault, so the last change counts.
        if await mesh.is_whole():
            seconds.setdefault("whole", time.monotonic() - began)
        else:
            seconds.pop("whole", None)
        return len(seconds) == 2

    if not await mesh.within(PATIENCE_S, has_recovered):
        raise Failure(f"no recovery from {kind} in {PATIENCE_S} s: {await mesh.status()}")
    return Recovery(kind, seconds["training"], max(seconds.values()))


async def _finish(mesh: Mesh) -> None:
    """A few more steps, so that the audit sees an end."""
    steps = len(read_jsonl(mesh.folder.metrics)) + _LAST_STEPS
    # One worker with the torch engine starts soonest.
    kept = [setting for setting in mesh.sets if not setting.startswith("rollout.")]
    mesh.sets = [*kept, f"run.steps={steps}", "rollout.workers=1"]
    launcher = mesh.train()
    if status := await asyncio.to_thread(launcher.wait, PATIENCE_S):
        raise Failure(f"the last resume ended with status {status}")


def _audit(mesh: Mesh) -> dict[str, int]:
    command = [*ROLLMESH, "audit", str(mesh.folder.root), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"the audit failed: {done.stdout}{done.stderr}")
    return {key: n for key, n in json.loads(done.stdout).items() if isinstance(n, int)}
