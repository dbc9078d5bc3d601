"""What the launcher shows of a run's files."""

from rollmesh.runs.jsonl import encode_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh_cli.ui.progress import LiveProgress


def test_each_evaluation_is_shown_once_in_whatever_order_they_end(job, capsys):
    folder, ended = RunDir(job.folder), []
    progress = LiveProgress(job.load(), folder, first_version=4)
    for step, name in [(0, "b"), (0, "a"), (4, "b"), (4, "a")]:
        counts = {"sample_count": 1, "unscored_count": 0, "reward_errors": 0}
        ended.append({"name": name, "step": step, "reward": 1.0, **counts})
        folder.evals.write_bytes(encode_jsonl(sorted(ended, key=lambda e: (e["step"], e["name"]))))
        progress.show_lines(4)
        progress.show_lines(4)
        (shown,) = capsys.readouterr().out.splitlines()
        assert shown.startswith(f"eval {name} at step {step}:")
