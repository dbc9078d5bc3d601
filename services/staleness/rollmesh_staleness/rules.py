"""The arithmetic of admission, batches and holds."""

from collections.abc import Collection, Iterable

from rollmesh_staleness.model import Limits, State, Token


def free_tokens(limits: Limits, version: int, leased: int, outstanding: int) -> int:
    """No term grows with the version, so a resume cannot cause a burst."""
    window = min(limits.lookahead + 1, limits.steps - version) * limits.groups_per_step
    return max(0, min(limits.max_concurrent_groups - leased, window - outstanding))


def choose_batch(limits: Limits, version: int, unclaimed: Collection[Token]) -> list[Token]:
    """The batch to train at `version`, or nothing if it has to wait."""
    committed = _by_urgency(token for token in unclaimed if token.state is State.COMMITTED)
    batch = committed[: limits.groups_per_step]
    if len(batch) < limits.groups_per_step:
        return []
    if limits.on_straggler == "wait":
        chosen = {token.id for token in batch}
        rest = _by_urgency(token for token in unclaimed if token.id not in chosen)
        # Before deadline d there are d - version more batches to be part of.
        for place, token in enumerate(rest, start=1):
            if place > (token.deadline - version) * limits.groups_per_step:
                return []
    return batch


def due_evaluations(limits: Limits, version: int) -> list[str]:
    return [
        name
        for name, every in limits.evaluations.items()
        if version in (0, limits.steps) or (every is not None and version % every == 0)
    ]


def _by_urgency(tokens: Iterable[Token]) -> list[Token]:
    return sorted(tokens, key=lambda token: (token.deadline, token.slot))
