"""Trains the demo's task with each loss, with ranks for rewards, and by distillation alone."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common.harness import ROLLMESH, add_set_flag, run_measured, set_flags
from rollmesh.runs.jsonl import read_jsonl
from rollmesh.runs.run_dir import RunDir

LEAST_AFTER = 0.8
RANKS = Path(__file__).parents[1] / "common/rank_reward.py"
# What each changes in the demo's config. The first one's model is the teacher of the last.
VARIANTS = {
    "decoupled_ppo": [],
    "ppo": ["algorithm.loss=ppo"],
    "gspo": ["algorithm.loss=gspo", "algorithm.loss_normalization=sequence"],
    "cispo": ["algorithm.loss=cispo"],
    "ranks": [f"reward.function={RANKS}:rank", "reward.mode=group"],
    "distillation": ["reward.function=none", "sampling.group_size=4"],
}


def run_variant(name: str, sets: list[str], teacher: Path) -> bool:
    """Prints its held-out curve, and returns whether it learned."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunDir(Path(scratch, "run"))
        extra = [f"teacher.name={teacher}"] if name == "distillation" else []
        flags = set_flags([*VARIANTS[name], *extra, *sets])
        command = [*ROLLMESH, "demo", "--run-dir", str(folder.root), *flags]
        finished = run_measured(command, Path(scratch, "output"))
        evaluations = read_jsonl(folder.evals)
        if name == "decoupled_ppo" and not teacher.exists():
            shutil.move(folder.final, teacher)

    learned = evaluations[-1]["reward"] >= LEAST_AFTER
    curve = ", ".join(f"{line['reward']:.0%} at step {line['step']}" for line in evaluations)
    verdict = "" if learned else "; DID NOT LEARN"
    print(f"{name}: {curve}; {finished.seconds:.0f} s{verdict}", flush=True)
    return learned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--teacher", type=Path, help="keep the demo's model here, or take it")
    add_set_flag(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        teacher = (args.teacher or Path(scratch, "teacher")).absolute()
        learned = sum(run_variant(name, args.sets, teacher) for name in args.only)
    print(f"{learned} of {len(args.only)} learned")
    sys.exit(learned < len(args.only))


if __name__ == "__main__":
    main()
