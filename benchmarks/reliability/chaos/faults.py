"""The faults. Each returns when it is over, and says whether it saw itself strike."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from random import Random
from typing import Any

import psutil

from benchmarks.reliability.chaos.meshes import Failure, Mesh, ProxiedMesh, is_alive
from benchmarks.reliability.chaos.network import LoseReply, Trap
from rollmesh.v1 import staleness_pb2, weights_pb2

# Longer than the 20 s after which keepalive pings give up on a connection.
LONG_S = 25
_TO_SPRING_S = 30
_REFUSAL = re.compile(r"do not match their digest|a delta (does not|is not|reaches)")
# Each call whose reply can be lost, with its service.
CALLS = {
    **dict.fromkeys(["Acquire", "Renew", "Release", "CheckToken", "Commit"], "staleness"),
    **dict.fromkeys(["ClaimBatch", "Publish", "ReleaseHold", "CopyLedger"], "staleness"),
    **dict.fromkeys(["Submit", "RecordEvaluation", "GetManifest", "FetchWeights"], "trainer"),
    "Generate": "router",
}
_MAY_BE_EMPTY = {
    "Acquire": staleness_pb2.AcquireResponse,
    "ClaimBatch": staleness_pb2.ClaimBatchResponse,
}

Victim = Callable[[Mesh, Random], psutil.Process]


@dataclass(frozen=True)
class Fault:
    kind: str
    strike: Callable[[Any, Random], Awaitable[bool]]


def _one_of(mesh: Mesh, kind: str, chance: Random) -> str:
    return chance.choice([name for name in mesh.services if name.startswith(kind)])


def service(kind: str) -> Victim:
    return lambda mesh, chance: mesh.process(_one_of(mesh, kind, chance))


def descendant(kind: str, word: str) -> Victim:
    def find(mesh: Mesh, chance: Random) -> psutil.Process:
        for process in service(kind)(mesh, chance).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    return process
        raise Failure(f"no process under the {kind} service has {word!r} in its command")

    return find


async def _kill_service(mesh: Mesh, name: str) -> bool:
    victim = mesh.process(name)
    was_alive = is_alive(victim)
    await mesh.kill([victim])
    mesh.restart(name)
    return was_alive


def kill(kind: str) -> Fault:
    return Fault(
        f"kill: {kind}", lambda mesh, chance: _kill_service(mesh, _one_of(mesh, kind, chance))
    )


def kill_two() -> Fault:
    async def strike(mesh: Mesh, chance: Random) -> bool:
        first, second = chance.sample(mesh.services, 2)
        has_struck = await _kill_service(mesh, first)
        await asyncio.sleep(chance.uniform(0, 2))
        return await _kill_service(mesh, second) and has_struck

    return Fault("kill: a service while another restarts", strike)


def kill_everything() -> Fault:
    async def strike(mesh: Mesh, chance: Random) -> bool:
        was_whole = await mesh.is_whole()
        await mesh.kill_everything()
        mesh.train()
        return was_whole

    return Fault("kill: everything, then --resume", strike)


def kill_part(what: str, find: Victim) -> Fault:
    """A process that belongs to a service."""

    async def strike(mesh: Mesh, chance: Random) -> bool:
        victim = find(mesh, chance)
        was_alive = is_alive(victim)
        await mesh.kill([victim])
        return was_alive

    return Fault(f"kill: {what}", strike)


def freeze(what: str, find: Victim, seconds: float | None = None) -> Fault:
    """By default, for a second longer than a lease."""

    async def strike(mesh: Mesh, chance: Random) -> bool:
        victim = find(mesh, chance)
        victim.suspend()
        await asyncio.sleep(seconds or mesh.config.staleness.lease_s + 1)
        was_frozen = victim.status() == psutil.STATUS_STOPPED
        victim.resume()
        return was_frozen

    return Fault(f"freeze {f'for {seconds} s' if seconds else 'past a lease'}: {what}", strike)


def freeze_for_good(what: str, find: Victim) -> Fault:
    async def strike(mesh: Mesh, chance: Random) -> bool:
        victim = find(mesh, chance)
        victim.suspend()
        mesh.doomed = victim
        return await mesh.within(5, lambda: victim.status() == psutil.STATUS_STOPPED)

    return Fault(f"freeze for good: {what}", strike)


def partition(state: str, seconds: float | None = None) -> Fault:
    """Cuts a service off from all its peers, or from one."""

    async def strike(mesh: ProxiedMesh, chance: Random) -> bool:
        name = chance.choice(mesh.services)
        # The driver's link to the trainer is idle between evaluations.
        pairs = [pair for pair in mesh.links if name in pair and pair != ("driver", "trainer")]
        links = [mesh.links[pair] for pair in chance.choice([pairs, [chance.choice(pairs)]])]
        before = sum(link.hits for link in links)
        for link in links:
            link.state.set(state)
        await asyncio.sleep(seconds or mesh.config.staleness.lease_s + 1)
        for link in links:
            link.state.set("open")
        return sum(link.hits for link in links) > before

    return Fault(f"partition {f'for {seconds} s' if seconds else 'past a lease'}: {state}", strike)


def cut_off_for_good(peer: str) -> Fault:
    """The router still reaches the worker. Its replacement gets a sound network."""

    async def strike(mesh: ProxiedMesh, chance: Random) -> bool:
        name = _one_of(mesh, "rollout", chance)
        link = mesh.links[name, peer]
        before, mesh.doomed = link.hits, mesh.process(name)
        link.state.set("reset")
        return await mesh.within(_TO_SPRING_S, lambda: link.hits > before)

    return Fault(f"partition for good: a worker from the {peer}", strike)


async def _spring(mesh: ProxiedMesh, names: list[str], trap: Trap) -> bool:
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mesh.relays[name].armed(trap))
        return await mesh.within(_TO_SPRING_S, trap.sprung.is_set)


def lose_reply(method: str, kind: str) -> Fault:
    def lose(reply: bytes, sprung: asyncio.Event) -> bytes:
        if method in _MAY_BE_EMPTY and not _MAY_BE_EMPTY[method].FromString(reply).tokens:
            return reply
        sprung.set()
        raise LoseReply

    return Fault(
        f"lost reply: {kind}",
        lambda mesh, chance: _spring(mesh, [_one_of(mesh, kind, chance)], Trap(method, lose)),
    )


def corrupt_weights(field: str) -> Fault:
    """Spoils a "delta" or a "chunk". Deltas are spoilt meanwhile, since a chunk follows one."""

    async def strike(mesh: ProxiedMesh, chance: Random) -> bool:
        place = chance.random()

        def corrupt(reply: bytes, sprung: asyncio.Event) -> bytes:
            piece = weights_pb2.FetchWeightsResponse.FromString(reply)
            found = "delta" if piece.delta else "chunk"
            if found == field:
                sprung.set()
            elif found == "chunk":
                return reply
            data = bytearray(getattr(piece, found))
            start = int(place * (len(data) - 8))
            data[start : start + 8] = bytes(byte ^ 0xFF for byte in data[start : start + 8])
            setattr(piece, found, bytes(data))
            spoilt.append(found)
            return piece.SerializeToString()

        def refusals() -> int:
            logs = (mesh.folder.log(name).read_text() for name in mesh.workers)
            return sum(len(_REFUSAL.findall(log)) for log in logs)

        before, spoilt = refusals(), list[str]()
        if not await _spring(mesh, ["trainer", *mesh.workers], Trap("FetchWeights", corrupt)):
            return False
        await mesh.until(lambda: refusals() >= before + len(spoilt), "a refusal of the weights", 30)
        return True

    return Fault(f"corrupt weights: a {field}", strike)


def upset_reward(how: str) -> Fault:
    """`how` is "hang" or "crash"."""

    async def strike(mesh: Mesh, chance: Random) -> bool:
        order = mesh.job / how
        order.touch()
        if not await mesh.within(_TO_SPRING_S, lambda: not order.exists()):
            order.unlink(missing_ok=True)
            return False
        (taken,) = mesh.job.glob(f"{how}.*")
        taken.unlink()
        with suppress(psutil.NoSuchProcess):
            mesh.doomed = psutil.Process(int(taken.suffix[1:]))
        return True

    return Fault(f"reward: {how}", strike)
