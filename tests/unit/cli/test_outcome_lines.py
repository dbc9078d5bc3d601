"""What `rollmesh train` says of a run at its end."""

import pytest

from rollmesh.runs.jsonl import encode_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh_cli.ui.outcome import outcome_lines


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ([0, 0, 0], "nothing was learnt"),
        ([0.355, 0.351, 0.327], "nothing was learnt"),
        ([0.355, 0.351, 0.357], "nothing was learnt"),
        ([0.1, 0.6, 0.1], "lost again"),
        ([], "nothing was learnt, by the training reward"),
    ],
)
def test_the_last_lines_say_when_nothing_was_learnt(job, scores, words):
    folder = RunDir(job.folder)
    evaluations = [{"name": "heldout", "step": n, "reward": r} for n, r in enumerate(scores)]
    folder.evals.write_bytes(encode_jsonl(evaluations))
    folder.metrics.write_bytes(encode_jsonl({"step": n, "reward": 0.33} for n in (1, 2)))
    last = outcome_lines(job.load(), folder)[-1]
    assert last.startswith("warning: ") and words in last
