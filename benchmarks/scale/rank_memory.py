"""What the first of two ranks holds beyond its share while it loads, publishes, saves and exports.

Each number is the peak of a rank's resident memory during that work, less what it has afterwards.
The bucket is set far below the model's size, as it would be for a large model. Linux only.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.common.harness import add_set_flag
from rollmesh.config.load import load_config
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import regions, total_bytes
from rollmesh_cli.commands.init import demo_files, write_files
from rollmesh_trainer.distributed.comm import Ranks
from rollmesh_trainer.distributed.rank_info import RankInfo
from rollmesh_trainer.service import load_worker_group

LAYOUTS = {
    "fsdp": [],
    "megatron": ["trainer.backend=megatron", "trainer.pipeline_parallel=2"],
}
RANKS = 2


def passing_mb(work: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")
    work()
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return (int(sizes["VmHWM"]) - int(sizes["VmRSS"])) * 1024 / 1e6


def be_a_rank(rank: int, job: Path, layout: str, sets: list[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sets = [f"trainer.ranks={RANKS}", "weights.bucket_mb=32", *LAYOUTS[layout], *sets]
    config = load_config(job / "config.toml", sets)
    rank_info = RankInfo(rank, RANKS, rank, RANKS, (job / "store").as_uri())
    ranks, loaded = Ranks(rank_info, config.trainer), []
    peaks = {"load": passing_mb(lambda: loaded.append(load_worker_group(config, ranks)))}
    (worker_group,) = loaded
    if rank:
        worker_group.follow()
        return
    manifest = worker_group.manifest()
    buffer = WeightBuffer(total_bytes(manifest), config.weights)
    for name in ("checkpoint", "export"):
        (job / name).mkdir()
    peaks["publish"] = passing_mb(lambda: worker_group.write_weights(buffer))
    peaks["save"] = passing_mb(lambda: worker_group.save_checkpoint(job / "checkpoint"))
    peaks["resume"] = passing_mb(lambda: worker_group.load_checkpoint(job / "checkpoint"))
    peaks["export"] = passing_mb(lambda: worker_group.export(job / "export"))
    worker_group.shutdown(is_finished=True)
    largest = max(region.stop - region.start for _, region in regions(manifest))
    sizes = [buffer.size / 1e6, largest / 1e6, *peaks.values()]
    print(f"| {layout} | {' | '.join(f'{size:.0f}' for size in sizes)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=[*LAYOUTS], default=[*LAYOUTS])
    parser.add_argument("--be", nargs=3, help=argparse.SUPPRESS)
    add_set_flag(parser)
    args = parser.parse_args()
    if args.be:
        be_a_rank(int(args.be[0]), Path(args.be[1]), args.be[2], args.sets)
        return

    print("| MB on rank 0 | Model | Largest tensor | Load | Publish | Save | Resume | Export |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for layout in args.layouts:
        with tempfile.TemporaryDirectory() as job:
            write_files(Path(job), demo_files())
            command = [
                sys.executable,
                "-Wignore",
                "-m",
                "benchmarks.scale.rank_memory",
                *sys.argv[1:],
                "--be",
            ]
            ranks = [subprocess.Popen([*command, str(rank), job, layout]) for rank in range(RANKS)]
            if {rank.wait() for rank in ranks} != {0}:
                sys.exit(f"a rank of {layout} failed")


if __name__ == "__main__":
    main()
