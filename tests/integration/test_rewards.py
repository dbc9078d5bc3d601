"""Rewards of several kinds together, through the real commands."""

import json

import pytest

from tests.support.endpoint import Endpoint
from tests.support.jobs import settings, write_rows

SECRET = "sk-very-secret"
FOR_TRL = """
def steps_left(completions, solution, n, trainer_state, **kwargs):
    assert [int(text) for text in solution] == n
    return [trainer_state.max_steps - trainer_state.global_step] * len(completions)
"""
FOR_VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": int(ground_truth), "pred": data_source}
"""
REWARD = """
[reward]
style = "trl"
headers_env = {{ Authorization = "GRADER_KEY" }}

[[reward.parts]]
name = "left"
function = "for_trl.py:steps_left"

[[reward.parts]]
name = "posted"
function = "{url}"
style = "native"
weight = 0.5
"""


def test_a_run_sums_foreign_and_remote_parts_and_says_that_they_never_vary(job):
    (job.folder / "for_trl.py").write_text(FOR_TRL)
    (job.folder / "for_verl.py").write_text(FOR_VERL)
    for name in ("train", "test"):
        rows = [{"prompt": "Go", "solution": str(n), "n": n, "data_source": name} for n in range(3)]
        write_rows(job.folder / f"{name}.jsonl", rows)
    job.env["GRADER_KEY"] = SECRET
    flags = settings(
        *("run.steps=2", "staleness.max_staleness=0", "data.label_key=solution"),
        "eval.heldout.reward={function='for_verl.py',style='verl'}",
    )
    with Endpoint(lambda body: {"rewards": [body["samples"][0]["metadata"]["n"]]}) as endpoint:
        usual = '[reward]\nfunction = "rewards.py:low_ids"'
        job.config.write_text(
            job.config.read_text().replace(usual, REWARD.format(url=endpoint.url))
        )
        output = job.train(*flags)

    assert len(job.samples()) == 16
    for sample in job.samples():
        left, n = 3 - sample["step"], sample["metadata"]["n"]
        assert (sample["reward"], sample["components"]) == (
            left + n / 2,
            {"left": left, "posted": n},
        )
    assert [line["reward/left"] for line in job.metrics()] == [2, 1]
    assert [line["reward"] for line in job.evals()] == pytest.approx([1, 1])
    assert job.samples("eval/heldout")[0]["reward_notes"] == {"pred": "test"}

    assert "warning: the reward never varies" in output
    assert "the reward never varies" in json.dumps(job.log("trainer"))
    assert {post.headers["Authorization"] for post in endpoint.posts} == {SECRET}
    files = [path for path in job.run_dir.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
