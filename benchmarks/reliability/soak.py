"""A long run on a tiny model, which fails if anything grows with the steps.

After a warm-up, the last quarter of the run is set against the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.common.harness import ROLLMESH, set_flags
from benchmarks.common.tiny_job import add_job_flags, workplace, write_job
from rollmesh.runs.jsonl import read_jsonl, read_jsonl_from_step
from rollmesh.runs.run_dir import RunDir

_SETTINGS = (
    "run.groups_per_step=1",
    "rollout.workers=1",
    "staleness.lookahead=2",
    "eval.heldout.every=50",
    "trainer.skip_flat_groups=false",
)
# oneDNN keeps kernels for each new number of tokens in a pass. At their usual size these bounded
# caches would still be filling after thousands of steps, and a leak could not be told from that.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32", "LRU_CACHE_CAPACITY": "32"}
_WARM_UP = 0.1
# For each unit, the growth that still counts as flat: an amount and a share, added together.
_SLACK = {
    "MB": (3, 0.01),
    "open files": (4, 0),
    "threads": (4, 0),
    "journal kB": (0, 0.25),
    "ms a step": (0, 0.15),
}

# For each owner and unit, its value at some steps.
Series = dict[tuple[str, str], list[tuple[int, float]]]


@dataclass(frozen=True)
class Trend:
    """One measure of one process, early and late in the run."""

    owner: str
    unit: str
    early: float
    late: float

    @property
    def is_flat(self) -> bool:
        amount, share = _SLACK[self.unit]
        return self.late <= self.early * (1 + share) + amount


def trends(series: Series, steps: int) -> Iterator[Trend]:
    start = steps * _WARM_UP
    quarter = (steps - start) / 4
    for (owner, unit), readings in series.items():
        early = [value for step, value in readings if start < step <= start + quarter]
        late = [value for step, value in readings if steps - quarter < step < steps]
        if not (early and late):
            sys.exit(f"there are too few readings of {owner}: take more steps, or --every-s")
        # The journal fills and empties. A mean of the times takes in checkpoints and evaluations.
        summary = {"journal kB": max, "ms a step": statistics.fmean}.get(unit, statistics.median)
        yield Trend(owner, unit, summary(early), summary(late))


def watch(launcher: psutil.Popen, folder: RunDir, every_s: float) -> Series:
    """Takes readings until the launcher ends."""
    series: Series = defaultdict(list)
    services: dict[str, psutil.Process] = {}
    step = 0
    while launcher.poll() is None:
        time.sleep(every_s)
        step = max((line["step"] for line in read_jsonl_from_step(folder.metrics, step)), default=0)
        # A reading fails when a process or a file has just gone.
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            services = services or _services(folder)
            readings = {("trainer", "journal kB"): _size(folder.journal) / 1e3}
            readings |= _read("launcher", [launcher])
            for name, process in services.items():
                readings |= _read(name, [process])
                if name.startswith("rollout"):
                    readings |= _read(f"{name}'s rewards", process.children(recursive=True))
            for key, value in readings.items():
                series[key].append((step, value))
    return series


def _services(folder: RunDir) -> dict[str, psutil.Process]:
    listed = json.loads(folder.mesh.read_bytes())["services"]
    return {service["name"]: psutil.Process(service["pid"]) for service in listed}


def _read(owner: str, processes: list[psutil.Process]) -> dict[tuple[str, str], float]:
    """The readings of the largest process, since a pool may grow up to its limit."""
    return {
        (owner, "MB"): max((each.memory_info().rss for each in processes), default=0) / 1e6,
        (owner, "open files"): max((each.num_fds() for each in processes), default=0),
        (owner, "threads"): max((each.num_threads() for each in processes), default=0),
    }


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def soak(config: Path, steps: int, sets: list[str], every_s: float) -> Series:
    """Trains, watches and audits one run."""
    folder, log = RunDir(config.parent / "run"), config.parent / "launcher.log"
    flags = set_flags([*_SETTINGS, *sets, f"run.steps={steps}"])
    with log.open("w") as output:
        command = [*ROLLMESH, "train", str(config), *flags]
        environment = _KERNEL_CACHES | dict(os.environ)
        launcher = psutil.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            series = watch(launcher, folder, every_s)
        finally:
            if launcher.poll() is None:
                launcher.terminate()
    # A restart would hide a leak.
    if launcher.wait() or "starting it again" in log.read_text():
        sys.exit(f"the run failed, or a service died; {log} ends with:\n{log.read_text()[-3000:]}")
    if subprocess.run([*ROLLMESH, "audit", str(folder.root)], check=False).returncode:
        sys.exit("the audit failed")
    series["run", "ms a step"] = [
        (line["step"], 1e3 * (line["time"] - before["time"]))
        for before, line in pairwise(read_jsonl(folder.metrics))
    ]
    return series


def report(found: list[Trend]) -> None:
    """Prints the table, and exits with a message unless all is flat."""
    print("| Of | Measure | Early | Late | Flat |\n|---|---|---|---|---|")
    for trend in found:
        cells = f"{trend.owner} | {trend.unit} | {trend.early:.1f} | {trend.late:.1f}"
        print(f"| {cells} | {'yes' if trend.is_flat else 'NO'} |")
    if grown := [f"{trend.unit} of {trend.owner}" for trend in found if not trend.is_flat]:
        sys.exit(f"These grew: {', '.join(grown)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--every-s", type=float, default=0.5, help="between two readings")
    parser.add_argument("--untimed", action="store_true", help="for a machine with other work")
    add_job_flags(parser)
    args = parser.parse_args()
    with workplace(args) as (root, model):
        series = soak(write_job(root / "soak", model), args.steps, args.sets, args.every_s)
        rows = [[*key, readings] for key, readings in series.items()]
        (root / "readings.json").write_text(json.dumps(rows))
        if args.untimed:
            del series["run", "ms a step"]
        report(list(trends(series, args.steps)))


if __name__ == "__main__":
    main()
