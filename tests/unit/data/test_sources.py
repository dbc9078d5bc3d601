"""Which row a slot stands for, where its columns are, and what a resume makes of a change."""

import json
from collections import Counter

import pandas as pd
import pytest

from rollmesh.config.resume import require_resumable
from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.v1.staleness_pb2 import CapacityToken
from rollmesh_driver.requests import RequestBuilder
from tests.support.jobs import write_rows

SOURCES = """
[[data.sources]]
name = "big"
path = "train.jsonl"
weight = 3

[[data.sources]]
name = "small"
path = "small.csv"
prompt_key = "q"
label_key = "a"
"""
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def load(tiny):
    tokenizer = Tokenizer(str(tiny.folder("llama")))
    return lambda config: load_run_data(config, tokenizer)


@pytest.fixture
def mixed(job):
    job.config.write_text(job.config.read_text().replace('path = "train.jsonl"', SOURCES))
    (job.folder / "small.csv").write_text("q,a\nfirst,007\nsecond,008\n")
    return job


@pytest.mark.parametrize("row_count", [3, 10])
def test_few_rows_fill_every_step_and_a_resume_at_the_end_of_a_pass_goes_on(job, load, row_count):
    config = job.load(f"data.path=train.jsonl@[:{row_count}]", "run.groups_per_step=4")

    def labels(slots):
        """From a driver that has just started."""
        requests = RequestBuilder(config, load(config), "run")
        return [int(requests.training_example(slot).label) for slot in slots]

    whole = labels(range(8 * row_count))
    assert labels(range(4 * row_count, 8 * row_count)) == whole[4 * row_count :]
    for start in range(0, len(whole), row_count):
        assert sorted(whole[start : start + row_count]) == list(range(row_count))


def test_a_request_names_its_source_and_that_sources_columns(mixed, load):
    config = mixed.load()
    requests = RequestBuilder(config, load(config), "run")
    sent = [requests.for_training(CapacityToken(id="t", slot=slot)) for slot in range(8)]
    columns = Counter((r.source, r.prompt_column, r.label_column) for r in sent)
    assert columns == {("big", "prompt", "label"): 6, ("small", "q", "a"): 2}
    assert {json.loads(r.label_json) for r in sent if r.source == "small"} == {"007", "008"}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.sources.big.weight=0", "data.sources.big.weight must be greater than 0"),
        ("data.sources.big.wieght=1", "did you mean data.sources.big.weight"),
        ("data.sources.weight=1", "data.sources.NAME.key"),
        ("data.sources.third.weight=1", "data.sources.third.path is required"),
        ("data.sources.big.name=small", r"toml: two \[\[data.sources\]\] .* name 'small'$"),
        ("data.sources={name='a', path='b'}", r"write \[\[data.sources\]\]"),
        ("data.path=a.jsonl", "toml: data.path does not go with"),
        ("data.sources.small.label_key=gold", "small.csv, line 2: .*data.sources.small.label_key"),
        ("data.folder=nowhere", "data.folder: there is no folder"),
    ],
)
def test_a_bad_source_is_named(mixed, load, setting, words):
    with pytest.raises(InputError, match=words):
        load(mixed.load(setting))


def test_on_a_resume_files_may_move_but_rows_and_weights_may_not_change(mixed, load):
    before = mixed.load()
    (moved := mixed.folder / "moved").mkdir()
    digest = load(before).training.digest()
    for name in ("train.jsonl", "test.jsonl"):
        (mixed.folder / name).rename(moved / name)
    table = pd.read_csv(mixed.folder / "small.csv", dtype=str)
    table.to_parquet(moved / "small.parquet")
    now = mixed.load("data.folder=moved", "data.sources.small.path=small.parquet")
    require_resumable(before, now)
    assert load(now).training.digest() == digest

    table.replace("008", "8").to_parquet(moved / "small.parquet")
    assert load(now).training.digest() != digest
    with pytest.raises(InputError, match=r"data\.sources\.big\.weight was 3\.0 and is now 2\.0"):
        require_resumable(before, mixed.load("data.sources.big.weight=2"))
    with pytest.raises(InputError, match=r"data\.sources was \['big'\] and is now"):
        require_resumable(mixed.load(unset=["data.sources.small"]), before)


@pytest.mark.parametrize(
    ("style", "row", "label", "metadata"),
    [
        ("trl", {"prompt": CHAT, "solution": "4"}, None, {"solution": "4"}),
        ("areal", {"messages": CHAT, "answer": "4"}, None, {"answer": "4"}),
        ("slime", {"input": CHAT, "label": "4", "metadata": {"a": 1}}, "4", {"metadata": {"a": 1}}),
        (
            "verl",
            {"prompt": CHAT, "reward_model": {"ground_truth": "4"}},
            "4",
            {"reward_model": {"ground_truth": "4"}},
        ),
    ],
)
def test_another_systems_rows_need_no_keys(job, load, style, row, label, metadata):
    write_rows(job.folder / "train.jsonl", [row])
    (got,) = load(job.load(f"reward.style={style}", unset=["eval"])).training.examples
    assert (got.prompt, got.label, got.metadata) == (CHAT, label, metadata)
    with pytest.raises(InputError, match=r"no key .*the keys there are"):
        load(job.load())
