"""Drives the real ledger and journal through seeded histories, beside a model of their rules."""

import argparse
import itertools
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.reliability.simulation.history import play
from benchmarks.reliability.simulation.system import Violation

# Crashes are simulated, so nothing is gained by waiting for a disk.
_MEMORY = Path("/dev/shm")


def simulate(seed: int, operations: int, first: int = 0) -> Counter[str]:
    """Plays whole histories until there have been that many operations. Returns what happened."""
    events: Counter[str] = Counter()
    for number in itertools.count(first):
        with tempfile.TemporaryDirectory(dir=_MEMORY if _MEMORY.is_dir() else None) as folder:
            try:
                play(f"{seed}/{number}", Path(folder), events)
            except Exception as error:
                error.add_note(f"To repeat it: --seed {seed} --first {number} --operations 1")
                raise
        if events["operations"] >= operations:
            break
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the history to begin with")
    args = parser.parse_args()
    logging.disable()
    try:
        events = simulate(args.seed, args.operations, args.first)
    except Violation as violation:
        sys.exit("\n".join([f"A promise is broken: {violation}", *violation.__notes__]))
    for event, count in sorted(events.items()):
        print(f"{count:>10,} {event}")
    print(f"No promise was broken in {events['operations']:,} operations")


if __name__ == "__main__":
    main()
