"""`rollmesh demo`: train on the lookup task, then show what changed."""

from collections.abc import Sequence
from pathlib import Path

from rollmesh.config.load import load_config
from rollmesh.runs.jsonl import read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh_cli.commands.init import demo_files, write_files
from rollmesh_cli.launcher.job import launch
from rollmesh_cli.ui.terminal import printable

_EXAMPLES = 4


def run_demo(run_dir: Path, sets: Sequence[str], unsets: Sequence[str], *, resume: bool) -> int:
    job = run_dir / "job"
    write_files(job, demo_files())
    config = load_config(job / "config.toml", sets, unsets)
    status = launch(config, run_dir, resume=resume, with_driver=True)
    if status == 0 and config.eval:
        _show_answers(RunDir(run_dir), config.eval[0].name, config.run.steps)
    return status


def _show_answers(folder: RunDir, evaluation: str, steps: int) -> None:
    before, after = (
        {line["row"]: line for line in read_jsonl(folder.evaluation_samples(evaluation, step))}
        for step in (0, steps)
    )
    print("\nHeld-out prompts, with the answers from before and after training:")
    for row in list(before)[:_EXAMPLES]:
        print(printable(f"\n  {before[row]['prompt']}"))
        print(f"    before: {before[row]['response']!r}\n    after:  {after[row]['response']!r}")
    print("\nTo train on data and a reward of your own, start from: rollmesh init my-job")
