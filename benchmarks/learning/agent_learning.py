"""Trains the example agent, and fails unless its held-out success rises enough."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common.harness import ROLLMESH, add_set_flag, run_measured, set_flags
from rollmesh.runs.jsonl import read_jsonl

CONFIG = Path(__file__).parents[2] / "examples" / "agent" / "config.toml"
LEAST_GAIN = 0.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="the run's folder")
    add_set_flag(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = args.keep or Path(scratch, "run")
        command = [*ROLLMESH, "train", str(CONFIG), "--run-dir", str(run_dir)]
        finished = run_measured([*command, *set_flags(args.sets)], Path(scratch, "output"))
        evaluations = read_jsonl(run_dir / "evals.jsonl")

    if unscored := sum(line["reward_errors"] for line in evaluations):
        sys.exit(f"the agent failed in {unscored} held-out episodes, so the scores do not compare")
    gain = evaluations[-1]["reward"] - evaluations[0]["reward"]
    curve = ", ".join(f"{line['reward']:.0%} at step {line['step']}" for line in evaluations)
    print(f"{curve}; {gain * 100:+.0f} points; {finished.seconds:.0f} s, {finished.peak_gb:.1f} GB")
    sys.exit(gain < LEAST_GAIN)


if __name__ == "__main__":
    main()
