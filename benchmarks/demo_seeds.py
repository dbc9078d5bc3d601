"""Runs the demo on several seeds, and fails unless every one of them learns."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROLLMESH, add_set_flag, run_measured, set_flags
from rollmesh.runs.lines import read_lines

MOST_BEFORE = 0.2
LEAST_AFTER = 0.9


def run_seed(seed: int, sets: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = Path(scratch, "run")
        flags = set_flags([*sets, f"run.seed={seed}"])
        command = [*ROLLMESH, "demo", "--run-dir", str(run_dir), *flags]
        finished = run_measured(command, Path(scratch, "output"))
        evaluations = read_lines(run_dir / "evals.jsonl")
        metrics = read_lines(run_dir / "metrics.jsonl")

    learned = evaluations[0]["reward"] <= MOST_BEFORE and evaluations[-1]["reward"] >= LEAST_AFTER
    curve = ", ".join(f"{line['reward']:.0%} at step {line['step']}" for line in evaluations)
    print(
        f"seed {seed}: {curve}; oldest sample {max(line['staleness_max'] for line in metrics)} "
        f"steps; {finished.seconds:.0f} s, {finished.peak_gb:.1f} GB"
        + ("" if learned else "; DID NOT LEARN"),
        flush=True,
    )
    return learned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    add_set_flag(parser)
    args = parser.parse_args()
    learned = sum(run_seed(seed, args.sets) for seed in args.seeds)
    print(f"{learned} of {len(args.seeds)} seeds learned")
    sys.exit(learned < len(args.seeds))


if __name__ == "__main__":
    main()
