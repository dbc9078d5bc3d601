"""The time from `rollmesh train` to its first step, on a tiny model or on a job of yours.

Each run takes one step. One that is not counted goes first, to compile and cache the imports.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common.harness import set_flags
from benchmarks.common.tiny_job import add_job_flags, workplace, write_job

_POLL_S = 0.01


def measure(python: str, config: Path, run_dir: Path, sets: list[str]) -> dict[str, float]:
    """Seconds to each milestone of a run, and the CPU seconds of all its processes."""
    command = [python, "-P", "-m", "rollmesh_cli", "train", str(config), "--run-dir", str(run_dir)]
    command += set_flags(["run.steps=1", *sets])
    milestones = {"mesh up": run_dir / "mesh.json", "first step": run_dir / "metrics.jsonl"}
    seconds: dict[str, float] = {}
    started, cpu_before = time.monotonic(), _children_cpu_seconds()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        try:
            while launcher.poll() is None:
                for name, path in milestones.items():
                    if name not in seconds and _has_content(path):
                        seconds[name] = time.monotonic() - started
                time.sleep(_POLL_S)
        finally:
            launcher.terminate()
    if launcher.returncode:
        sys.exit(f"{' '.join(command)} exited with {launcher.returncode}")
    return seconds | {
        "exit": time.monotonic() - started,
        "CPU": _children_cpu_seconds() - cpu_before,
    }


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:
        return False


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_job_flags(parser)
    parser.add_argument("--config", type=Path, help="a job, in place of the tiny one")
    parser.add_argument("--beside", metavar="PYTHON", help="that of another checkout, to compare")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-warm-up", action="store_true", help="count the first run too")
    args = parser.parse_args()
    pythons = {"ours": sys.executable} | ({"other": args.beside} if args.beside else {})
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in pythons}
    with workplace(args) as (root, model):
        config = args.config or write_job(root / "job", model)
        sets = args.sets if args.config else ["rollout.workers=1", *args.sets]
        for index in range(args.no_warm_up, args.rounds + 1):
            for name, python in pythons.items():
                seconds = measure(python, config, root / f"{name}-{index}", sets)
                if index:
                    runs[name].append(seconds)
    for name, measured in runs.items():
        # A short run may end between two looks at mesh.json.
        keys = [key for key in measured[0] if all(key in run for run in measured)]
        medians = (f"{key} {statistics.median(run[key] for run in measured):.2f} s" for key in keys)
        print(f"{name}: {', '.join(medians)}")


if __name__ == "__main__":
    main()
