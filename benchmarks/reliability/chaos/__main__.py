"""Strikes real meshes with seeded faults, times their recovery, and audits what they trained."""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.common.tiny_job import add_job_flags, workplace, write_job
from benchmarks.reliability.chaos.attack import Outcome, Recovery, attack
from benchmarks.reliability.chaos.meshes import Failure
from benchmarks.reliability.chaos.scenarios import SCENARIOS, SHORT

_RESULTS = TypeAdapter(dict[str, Outcome])


def print_tables(outcomes: dict[str, Outcome]) -> None:
    by_kind: dict[str, list[Recovery]] = defaultdict(list)
    print("| Run | Faults | Missed | Steps | Groups | Abandoned | Lost | Doubled | Too old |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name, outcome in outcomes.items():
        audit = outcome.audit
        cells = [name, len(outcome.recoveries), outcome.missed, audit["steps"], audit["groups"]]
        cells += [outcome.abandoned_slots, audit["lost"], audit["doubled"], audit["too_old"]]
        print(f"| {' | '.join(map(str, cells))} |")
        for recovery in (*outcome.baseline, *outcome.recoveries):
            by_kind[recovery.kind].append(recovery)
    print("\n| Fault | Count | Training again, s | Worst | Whole again, s | Worst |")
    print("|---|---|---|---|---|---|")
    for kind, recoveries in sorted(by_kind.items()):
        columns = [r.training_s for r in recoveries], [r.whole_s for r in recoveries]
        times = " | ".join(f"{statistics.median(each):.1f} | {max(each):.1f}" for each in columns)
        print(f"| {kind} | {len(recoveries)} | {times} |")


def main() -> None:
    scenarios = SCENARIOS | {"short": SHORT}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=scenarios, default=list(SCENARIOS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--once", action="store_true", help="each fault only once")
    parser.add_argument("--results", type=Path, help="a file to gather several calls in")
    add_job_flags(parser)
    args = parser.parse_args()

    has_results = args.results and args.results.exists()
    outcomes = _RESULTS.validate_json(args.results.read_bytes()) if has_results else {}
    with workplace(args) as (root, model):
        for name in dict.fromkeys(args.only):
            config = write_job(root / name, model)
            scenario = scenarios[name].with_each_fault_once() if args.once else scenarios[name]
            try:
                run = attack(scenario, config, f"{args.seed}/{name}", args.sets)
                outcomes[name] = asyncio.run(run)
            except Failure as failure:
                sys.exit(f"The run in {config.parent} failed: {failure}")
            if args.results:
                args.results.write_bytes(_RESULTS.dump_json(outcomes))
    print_tables(outcomes)


if __name__ == "__main__":
    main()
