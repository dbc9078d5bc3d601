"""Each format, as its usual writers and people save it, gives the same rows."""

import csv
import datetime
import decimal
import gzip
import io
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmesh.config.sections.data import Selection
from rollmesh.data.example import ColumnSpec
from rollmesh.data.readers.hf_datasets import EVALUATION_SPLITS
from rollmesh.data.readers.resolve import Location
from rollmesh.errors import InputError

ROWS = [
    {"prompt": 'Say "caf\u00e9",\nplease; now\there', "label": "007", "topic": "NA"},
    {"prompt": "[1, 2] is a list", "label": "1.50", "topic": ""},
    {"prompt": "\u4e2d\u2028\u6587", "label": "true", "topic": "x"},
]
EXPECTED = [(row["prompt"], row["label"], {"topic": row["topic"]}) for row in ROWS]
MESSAGES = [{"role": "user", "content": 'It\'s "two"'}]


def examples_of(folder, paths, label_key="label", **selection):
    spec = ColumnSpec(("prompt",), (label_key,), "tools")
    return list(Location(folder, paths, Selection(**selection)).examples(spec))


def read(*arguments, **options):
    return [
        (example.prompt, example.label, example.metadata)
        for example in examples_of(*arguments, **options)
    ]


def as_csv(delimiter=",", header=("prompt", "label", "topic"), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


FRAME = pd.DataFrame(ROWS)
TEXTS = {
    "lines.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "no_suffix": FRAME.to_json(orient="records", lines=True),
    "cased.jsonl": FRAME.rename(columns={"label": "LABEL"}).to_json(orient="records", lines=True),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "by_column.json": json.dumps(FRAME.to_dict("list")),
    "pandas.json": FRAME.to_json(),
    "pandas_split.json": FRAME.to_json(orient="split"),
    "by_id.json": FRAME.to_json(orient="index"),
    "plain.csv": as_csv(),
    "plain.tsv": as_csv("\t"),
    "tabs.txt": as_csv("\t"),
    "quoted.CSV": as_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(";"),
    "hint.csv": "sep=;\n" + as_csv(";"),
    "title.csv": 'Prompt,,\n"Made on Monday, by us"\n\n' + as_csv(),
    "blank_rows.csv": "\n" + as_csv().replace("NA\n", "NA\n\n,,\n \n") + ",,\n",
    "cased.csv": as_csv(header=("Prompt ", "LABEL", "topic")),
    "ragged.csv": as_csv().replace("NA\n", "NA,,\n").replace("1.50,", "1.50"),
    "joined.csv": as_csv().replace("NA\n", "NA\n\ufeffprompt,label,topic\n"),
    "pandas.csv": FRAME.to_csv(),
}
SAVINGS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_file_gives_the_same_rows_however_it_was_saved(tmp_path, name):
    for saving, encode in SAVINGS.items():
        (tmp_path / name).write_bytes(encode(TEXTS[name]))
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(encode(TEXTS[name])))
        assert read(tmp_path, name) == read(tmp_path, f"{name}.gz") == EXPECTED, saving


def test_an_array_longer_than_one_read_keeps_its_rows_and_lines(tmp_path):
    rows = [{"prompt": "x" * 1000, "label": 10**30 + n} for n in range(2500)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    got = examples_of(tmp_path, "a.json")
    assert [example.label for example in got] == [row["label"] for row in rows]
    assert [example.position for example in got] == list(range(2, 10_002, 4))


def test_parquet_and_saved_folders_give_the_same_rows(tmp_path):
    FRAME.set_axis([5, 3, 9]).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    table = datasets.Dataset.from_list(ROWS)
    table.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(test=table.select([2]), train=table).save_to_disk(tmp_path / "both")
    for path in ("a.parquet", "a.parquet.gz", "one", "both", "one/*.arrow"):
        assert read(tmp_path, path) == EXPECTED, path
    assert read(tmp_path, "both", split="test") == EXPECTED[2:]
    held_out = Location(tmp_path, "both", Selection(), EVALUATION_SPLITS)
    assert [
        example.label for example in held_out.examples(ColumnSpec(("prompt",), ("label",), ""))
    ] == ["true"]
    for path, split, words in (
        ("both", "dev", "no split 'dev'; set `split` to one of 'test', 'train'"),
        ("one", "test", "one saved table"),
        ("a.parquet", "test", "no split to choose"),
        (".", None, "save_to_disk did not write.*It holds a.parquet, "),
    ):
        with pytest.raises(InputError, match=words):
            read(tmp_path, path, split=split)


@pytest.mark.parametrize("span", ["1:3", ":2", "2:", "-2:", "1:-1", "0:0", ":"])
def test_a_slice_counts_through_the_files_of_its_path(tmp_path, span):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text(as_csv())
    taken = slice(*(int(end) if end else None for end in span.split(":")))
    got = read(tmp_path, (f"*.csv@[{span}]", f"a.csv@[{span}]"))
    assert got == (EXPECTED * 2)[taken] + EXPECTED[taken]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_cell_holds_messages_and_objects_as_json_or_as_pandas_writes_them(tmp_path, write):
    row = {"prompt": MESSAGES, "gold": {"n": "007"}, "metadata": {"a": 1}, "tools": [{"b": None}]}
    pd.DataFrame([{key: write(value) for key, value in row.items()}]).rename(
        columns={"metadata": "Metadata", "tools": "TOOLS"}
    ).to_csv(tmp_path / "a.csv")
    others = {key: value for key, value in row.items() if key != "prompt"}
    assert read(tmp_path, "a.csv", "gold.n") == [(MESSAGES, "007", others)]
    assert read(tmp_path, "a.csv", "gold")[0][1] == write({"n": "007"})


def test_values_that_json_lacks_become_values_that_it_has(tmp_path):
    cases = {
        "day": ([datetime.date(2024, 1, 2)], "2024-01-02"),
        "moment": ([datetime.datetime(2024, 1, 2, 3, 4)], "2024-01-02T03:04:00"),
        "span": ([datetime.timedelta(minutes=1)], 60.0),
        "money": ([decimal.Decimal("1.50")], "1.50"),
        "text": ([b"caf\xc3\xa9"], "caf\u00e9"),
        "picture": ([{"bytes": b"\xff\xd8", "path": None}], {"bytes": "/9g=", "path": None}),
        "missing": ([[float("nan"), 1.5]], [None, 1.5]),
        "short": (pa.array([0.1], pa.float32()), 0.1),
        "map": (pa.array([[(1, "a")]], pa.map_(pa.int8(), pa.string())), {"1": "a"}),
        "category": (pa.array(["a"]).dictionary_encode(), "a"),
        "json": (pa.array(['{"a": null}'], pa.json_()), {"a": None}),
    }
    columns = {name: column for name, (column, _) in cases.items()}
    pq.write_table(pa.table({"prompt": ["a"], "label": [7], **columns}), tmp_path / "a.parquet")
    assert read(tmp_path, "a.parquet") == [("a", 7, {k: value for k, (_, value) in cases.items()})]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", b'prompt,label\n"a\nb",1\nc, d,2\n', "line 4: the header .* 2 columns.* has 3"),
        ("a.csv", b"prompt,label\na\nb,1\n", "line 2: .*line break needs quotes"),
        ("a.csv", b'prompt,label\na,1\n"b,2\nc,3\n', "line 3: a quote is unclosed"),
        ("a.csv", b"Title\nq;a\nb;1\n", "line 3: no key 'prompt'; the keys there are 'q', 'a'"),
        ("a.csv", b"prompt,label,label\na,1,2\n", "line 1: two columns have the name 'label'"),
        ("a.csv", b"prompt,label\n,1\n", "line 2: 'prompt' is empty"),
        ("a.csv", b'prompt,label\n"[{""role"": 1",1\n', "line 2: .*starts as a message list"),
        ("a.csv", b"prompt,label\n\xc3\xa9,1\ncaf\xe9,2\n", "line 3: not UTF-8"),
        ("a.csv", "prompt,label\n".encode("utf-16-le"), "NUL bytes"),
        ("a.csv", b"PK\x03\x04", "save the sheet as CSV"),
        ("a.yaml", b"- prompt: a\n  label: 1\n", "unknown format; the file is not JSON"),
        ("a.txt", b"One line of text\n", "unknown format"),
        ("a.txt", b"q,a\nb,1\n", "if it is a table, set data.prompt_key"),
        ("a.txt", b"q,label\nb,1\n", "line 2: no key 'prompt'; the keys there are 'q', 'label'"),
        ("a.json", b'[\n{"prompt": "a", "label": 1},\n{"prompt": }]', "line 3: not valid JSON"),
        ("a.json", b'[{"prompt": "a", "label": 1}, {"label": 2}]', "row 2: no key 'prompt'"),
        ("a.json", b'[\n{"prompt": "a", "label": 1},\n', "the file ends inside an array"),
        ("a.json", b"// Rows\n[]", "line 1: not valid JSON: Expecting value at '// Rows'"),
        ("a.json", b'["a", "b"]', "line 1: each row must be one JSON object"),
        ("a.json", b'{"train": [{"a": 1}], "test": [{"a": 1}]}', r"several .*\('train', 'test'\)"),
        ("a.jsonl", b'{"q": [{"role": "user"}], "a": 1}', "the keys there are 'q', 'a'"),
        ("a.jsonl.gz", gzip.compress(TEXTS["lines.jsonl"].encode())[:-9], "cut short"),
        ("a.parquet", b"PAR1 and no more", "cannot read the table"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", pd.DataFrame({"prompt": ["a", None], "label": 1}).to_parquet(), "row 2: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        read(tmp_path, name)
