"""Wall time per step on the demo's work: rollmesh beside TRL, on the same cores and compute type.

The time runs from the start of the first step to the end of the last. For rollmesh that takes in
sampling, scoring, the journal, the ledger and every weight transfer. Neither side evaluates.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import torch

from benchmarks.harness import ROLLMESH, add_set_flag, run_measured, set_flags
from rollmesh.config.load import load_config
from rollmesh.policy.loading import compute_dtype
from rollmesh.runs.lines import read_lines
from rollmesh_cli.cores import usable_cores
from rollmesh_cli.starter import demo_files, write_files

# Once the task is learnt, nearly every group is flat and skipped, which would flatter rollmesh.
STEPS = 16
PEER = "TRL"
VARIANTS = {
    "rollmesh": [],
    "rollmesh, flat groups not skipped": ["trainer.skip_flat_groups=false"],
    "rollmesh, weights over gRPC": ["weights.transport=grpc"],
}


@dataclass(frozen=True)
class Result:
    seconds_per_step: float
    tokens_per_step: float
    last_reward: float
    peak_gb: float


def measure(name: str, config: Path, sets: list[str]) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "metrics.jsonl")
        if name == PEER:
            command = [sys.executable, "-m", "benchmarks.trl_grpo", str(config), str(metrics)]
        else:
            command = [*ROLLMESH, "train", str(config), "--run-dir", scratch, "--unset", "eval"]
            command += set_flags([*VARIANTS[name], "rollout.gpus=[]", "trainer.gpus=[]"])
        finished = run_measured([*command, *set_flags(sets)], Path(scratch, "output"))
        steps = read_lines(metrics)
    began = steps[0]["time"] - steps[0]["step_seconds"]
    return Result(
        seconds_per_step=(steps[-1]["time"] - began) / len(steps),
        tokens_per_step=statistics.fmean(step["response_tokens"] for step in steps),
        last_reward=steps[-1]["reward"],
        peak_gb=finished.peak_gb,
    )


def print_table(results: dict[str, list[Result]]) -> None:
    medians = {
        name: Result(*map(statistics.median, zip(*map(astuple, runs), strict=True)))
        for name, runs in results.items()
    }
    print("| System | s per step | Speed over TRL | Tokens per step | Last reward | Peak GB |")
    print("|---|---|---|---|---|---|")
    for name, result in medians.items():
        ratio = medians[PEER].seconds_per_step / result.seconds_per_step
        peak_gb = max(run.peak_gb for run in results[name])
        print(
            f"| {name} | {result.seconds_per_step:.2f} | {ratio:.1f}x | "
            f"{result.tokens_per_step:.0f} | {result.last_reward:.2f} | {peak_gb:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each has a seed of its own")
    add_set_flag(parser)
    args = parser.parse_args()
    args.sets.insert(0, f"run.steps={STEPS}")

    results: dict[str, list[Result]] = {name: [] for name in (PEER, *VARIANTS)}
    with tempfile.TemporaryDirectory() as job:
        write_files(Path(job), demo_files())
        path = Path(job, "config.toml")
        config = load_config(path, args.sets)
        dtype = compute_dtype(config.model.dtype, torch.device("cpu"))
        print(f"{config.run.steps} steps in {dtype} on {usable_cores()} cores")
        for seed in range(args.rounds):
            for name, runs in results.items():
                runs.append(measure(name, path, [*args.sets, f"run.seed={seed}"]))
                print(f"seed {seed}, {name}: {runs[-1]}", flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
