"""Runs the demo on several seeds, and fails unless every one of them learns."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common.harness import ROLLMESH, add_set_flag, run_measured, set_flags
from rollmesh.runs.jsonl import read_jsonl

MOST_BEFORE = 0.2
LEAST_AFTER = 0.9


def run_seed(seed: int, sets: list[str], *, until_learnt: bool) -> bool:
    """Prints its held-out curve, and returns whether it learned."""
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = Path(scratch, "run")
        flags = set_flags([*sets, f"run.seed={seed}"])
        command = [*ROLLMESH, "demo", "--run-dir", str(run_dir), *flags]

        def is_enough() -> bool:
            scores = (line["reward"] for line in read_jsonl(run_dir / "evals.jsonl"))
            return until_learnt and any(score >= LEAST_AFTER for score in scores)

        finished = run_measured(command, Path(scratch, "output"), is_enough)
        evaluations = read_jsonl(run_dir / "evals.jsonl")
        metrics = read_jsonl(run_dir / "metrics.jsonl")

    learned = evaluations[0]["reward"] <= MOST_BEFORE and evaluations[-1]["reward"] >= LEAST_AFTER
    curve = ", ".join(f"{line['reward']:.0%} at step {line['step']}" for line in evaluations)
    entropy = min(line["sampler_entropy"] for line in metrics[:5])
    gap = max(line[key] or 0 for line in metrics for key in ("logprob_gap", "update_gap"))
    print(
        f"seed {seed}: {curve}; oldest sample {max(line['staleness_max'] for line in metrics)} "
        f"steps; least entropy in steps 1 to 5 {entropy:.2f}; largest gap {gap:.2f}; "
        f"{finished.seconds:.0f} s, {finished.peak_gb:.1f} GB"
        + ("" if learned else "; DID NOT LEARN"),
        flush=True,
    )
    return learned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(20)))
    parser.add_argument("--until-learnt", action="store_true", help="stop a run once it has")
    add_set_flag(parser)
    args = parser.parse_args()
    learned = sum(run_seed(seed, args.sets, until_learnt=args.until_learnt) for seed in args.seeds)
    print(f"{learned} of {len(args.seeds)} seeds learned")
    sys.exit(learned < len(args.seeds))


if __name__ == "__main__":
    main()
