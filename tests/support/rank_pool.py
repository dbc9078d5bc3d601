"""Several ranks that try many layouts in turn, since starting them is the slow part.

Each case leaves a folder with the checkpoint after each step, and `result.json`.
"""

import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import asdict
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from rollmesh.config.load import load_config
from rollmesh.v1 import Group
from rollmesh.weights.buffer import WeightBuffer
from rollmesh.weights.manifest import manifest_digest, total_bytes
from rollmesh_trainer.checkpoint import shards
from rollmesh_trainer.distributed.comm import Ranks
from rollmesh_trainer.distributed.rank_info import RankInfo
from rollmesh_trainer.service import load_worker_group
from rollmesh_trainer.step import Step
from tests.support.optimizers import freezing, more_optimizers
from tests.support.tools import ROOT

RATE = 1e-3
_SLOW_IMPORTS = (
    "rollmesh_trainer.backends.megatron.backend",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
)


class LastingRanks(Ranks):
    def shutdown(self):
        """They stay together for the next case."""


def run_cases(job, cases):
    """A case has a `name`, a `size`, `sets` and `batches` of group files.

    It may start from a `checkpoint`, and name `frozen` parameters. If it `publishes`, it also
    leaves an export and a digest.
    """
    (job.folder / "cases.json").write_text(json.dumps(cases))
    env = job.env | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-m", __name__, job.config], cwd=ROOT, env=env, check=True)


def lead(worker_group, config, case, folder):
    if "checkpoint" in case:
        worker_group.load_checkpoint(folder.parent / case["checkpoint"])
    metrics = []
    for number, files in enumerate(case["batches"], start=1):
        step = Step(worker_group, config, [Group.FromString(Path(f).read_bytes()) for f in files])
        step.prepare()
        metrics.append(asdict(step.finish(RATE)))
        (folder / str(number)).mkdir(parents=True)
        worker_group.save_checkpoint(folder / str(number))
    result = {"metrics": metrics}
    if case.get("publishes"):
        (folder / "export").mkdir()
        worker_group.export(folder / "export")
        manifest = worker_group.write_weights(
            WeightBuffer(total_bytes(worker_group.manifest()), config.weights)
        )
        result["digest"] = manifest_digest(manifest)
    (folder / "result.json").write_text(json.dumps(result))
    worker_group.shutdown(is_finished=True)


@more_optimizers()
def be_a_rank(path, cases, rank_info):
    # NCCL lets ranks share a GPU only if it takes them for different machines.
    os.environ["NCCL_HOSTID"] = f"rank-{rank_info.rank}"
    # So that even a tiny tensor is read and gathered in several slices.
    shards._SLICE_ELEMENTS = 2000
    ranks = None
    for case in cases:
        config = load_config(path, [*case["sets"], f"trainer.ranks={rank_info.size}"])
        if ranks is None or ranks.size == 1:
            ranks = LastingRanks(rank_info, config.trainer)
        ranks.ensure_process_group()
        lasting = set(dist.distributed_c10d._world.pg_map)
        with freezing(case.get("frozen", ())):
            worker_group = load_worker_group(config, ranks)
        if ranks.rank:
            worker_group.follow()
        else:
            lead(worker_group, config, case, path.with_name(case["name"]))
        # Megatron makes dozens of groups, and each has a thread that wakes 100 times a second.
        for group in [g for g in dist.distributed_c10d._world.pg_map if g not in lasting]:
            dist.destroy_process_group(group)
        del worker_group
        gc.collect()
    Ranks.shutdown(ranks)


def main():
    """The ranks are forks, so that their imports are made once. CUDA would not survive that."""
    method = "spawn" if torch.cuda.device_count() else "fork"
    gc.disable()
    for module in _SLOW_IMPORTS if method == "fork" else ():
        importlib.import_module(module)
    gc.freeze()
    gc.enable()

    path, starts = Path(sys.argv[1]), multiprocessing.get_context(method)
    cases = json.loads(path.with_name("cases.json").read_text())
    for size in sorted({case["size"] for case in cases}):
        theirs = [case for case in cases if case["size"] == size]
        rendezvous = path.with_name(f"store-{size}").as_uri()
        running = {}
        for rank in range(size):
            rank_info = RankInfo(rank, size, rendezvous=rendezvous)
            process = starts.Process(target=be_a_rank, args=[path, theirs, rank_info], daemon=True)
            process.start()
            running[process.sentinel] = process
        while running:
            ended = running.pop(wait(running)[0])
            ended.join()
            assert ended.exitcode == 0


if __name__ == "__main__":
    main()
