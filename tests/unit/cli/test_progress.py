"""What the launcher shows of a run's files, and how much of them it reads."""

import pytest

from rollmesh.errors import InputError
from rollmesh.runs.jsonl import encode_lines, read_jsonl, read_lines_from_step
from rollmesh.runs.run_dir import RunDir
from rollmesh_cli.ui.progress import LiveProgress


@pytest.mark.parametrize("width", [1, 700, 50_000])
@pytest.mark.parametrize("step", [0, 1, 37, 60, 61])
def test_the_lines_from_a_step_on_are_those_of_the_whole_file(tmp_path, width, step):
    path = tmp_path / "metrics.jsonl"
    assert read_lines_from_step(path, step) == []
    lines = [{"step": n // 2, "text": "x" * width} for n in range(2, 122)]
    path.write_bytes(encode_lines(lines) + b'{"step": 61, "unfin')
    assert read_lines_from_step(path, step) == [line for line in lines if line["step"] >= step]


def test_the_beginning_of_a_long_file_is_not_read(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b"damaged\n" + encode_lines({"step": n} for n in range(5000)))
    assert read_lines_from_step(path, 4999) == [{"step": 4999}]
    with pytest.raises(InputError, match="line 1: damaged"):
        read_jsonl(path)


def test_each_evaluation_is_shown_once_in_whatever_order_they_end(job, capsys):
    folder, ended = RunDir(job.folder), []
    progress = LiveProgress(job.load(), folder, first_version=4)
    for step, name in [(0, "b"), (0, "a"), (4, "b"), (4, "a")]:
        counts = {"sample_count": 1, "unscored_count": 0, "reward_errors": 0}
        ended.append({"name": name, "step": step, "reward": 1.0, **counts})
        folder.evals.write_bytes(encode_lines(sorted(ended, key=lambda e: (e["step"], e["name"]))))
        progress.show_lines(4)
        progress.show_lines(4)
        (shown,) = capsys.readouterr().out.splitlines()
        assert shown.startswith(f"eval {name} at step {step}:")
