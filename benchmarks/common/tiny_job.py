"""An asynchronous job on a tiny model, for benchmarks that measure the mesh and not the model."""

import argparse
import json
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common.harness import add_set_flag
from rollmesh.utils.atomic_io import remove_folder

_CONFIG = """
[run]
steps = 1_000_000
groups_per_step = 2

[model]
name = "model"
dtype = "float32"

[data]
path = "train.jsonl"

[sampling]
group_size = 4
max_new_tokens = 2
top_k = 40

[reward]
function = {reward}
mode = "group"

[optimizer]
lr = 1e-5

[rollout]
workers = 2
gpus = []

[trainer]
gpus = []

[[eval]]
name = "heldout"
path = "test.jsonl"
every = 10
sampling = {{ temperature = 0, group_size = 1, max_new_tokens = 2 }}
reward = {{ function = "exact_match" }}
"""


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    add_set_flag(parser)
    parser.add_argument("--model", type=Path, help="a model's folder, in place of a random one")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the runs")


@contextmanager
def workplace(args: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """A folder for jobs, and the model's. After a failure the folder stays, for its logs."""
    # So that a benchmark which is told to stop ends its mesh first.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="rollmesh-", dir=args.keep)).absolute()
    print(f"Working in {root}", flush=True)
    if not args.model:
        from tests.support.models import llama, save_random_model

        save_random_model(llama(), root / "model")
    yield root, (args.model or root / "model").absolute()
    if not args.keep:
        remove_folder(root)


def write_job(folder: Path, model: Path) -> Path:
    """Writes the job in a new folder, and returns the path of its config."""
    folder.mkdir()
    (folder / "model").symlink_to(model)
    for name, count in (("train", 200), ("test", 2)):
        rows = ({"prompt": f"{name} row {index}", "label": str(index)} for index in range(count))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    reward = f"{Path(__file__).with_name('tiny_reward.py')}:score"
    config = folder / "config.toml"
    config.write_text(_CONFIG.format(reward=json.dumps(reward)))
    return config
