"""Several ranks that try many layouts in turn, since starting them is the slow part.

Each case leaves a folder with the checkpoint after each step, an export and `result.json`.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from rollmesh.config.load import load_config
from rollmesh.v1 import Group
from rollmesh.weights.block import Block
from rollmesh.weights.manifest import manifest_digest, total_bytes
from rollmesh_trainer import pieces
from rollmesh_trainer.placement import Placement
from rollmesh_trainer.ranks import Ranks
from rollmesh_trainer.service import load_backend
from rollmesh_trainer.step import Step
from tests.support.tools import ROOT

RATE = 1e-3


class LastingRanks(Ranks):
    def part(self):
        """They stay together for the next case."""


def run_cases(job, size, cases):
    """A case has a `name`, `sets`, `batches` of group files and optionally a `checkpoint`."""
    (job.folder / "cases.json").write_text(json.dumps(cases))
    meeting_point = (job.folder / f"store-{size}").as_uri()
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, job.config],
            cwd=ROOT,
            env=job.env
            | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            | Placement(rank, size, rank, size, meeting_point).as_variables(),
        )
        for rank in range(size)
    ]
    assert [rank.wait() for rank in ranks] == [0] * size


def lead(backend, config, case, folder):
    if "checkpoint" in case:
        backend.load_checkpoint(folder.parent / case["checkpoint"])
    figures = []
    for number, files in enumerate(case["batches"], start=1):
        step = Step(backend, config, [Group.FromString(Path(f).read_bytes()) for f in files])
        step.prepare()
        figures.append(asdict(step.finish(RATE)))
        (folder / str(number)).mkdir(parents=True)
        backend.save_checkpoint(folder / str(number))
    (folder / "export").mkdir()
    backend.export(folder / "export")
    manifest = backend.write_weights(Block(total_bytes(backend.manifest()), config.weights))
    result = {"figures": figures, "digest": manifest_digest(manifest)}
    (folder / "result.json").write_text(json.dumps(result))
    backend.dismiss(is_finished=True)


def main():
    # So that even a tiny tensor is read and gathered in several slices.
    pieces._SLICE_ELEMENTS = 2000
    path, ranks = Path(sys.argv[1]), None
    for case in json.loads(path.with_name("cases.json").read_text()):
        config = load_config(path, [*case["sets"], f"trainer.ranks={os.environ['WORLD_SIZE']}"])
        if ranks is None or ranks.size == 1:
            ranks = LastingRanks(Placement.of(os.environ, config.trainer), config.trainer)
        backend = load_backend(config, ranks)
        if ranks.rank:
            backend.follow()
        else:
            lead(backend, config, case, path.with_name(case["name"]))
    Ranks.part(ranks)


if __name__ == "__main__":
    main()
