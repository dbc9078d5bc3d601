"""Cells that stand for more than their text, alike in every format."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmesh.config.data_keys import Selection
from rollmesh.data.locations import Location
from rollmesh.data.rows import Wanted
from rollmesh.errors import InputError

FORMATS = ["jsonl", "csv", "parquet"]


def save(path, rows):
    """A CSV's lists and objects are Python literals, as pandas writes them."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    location = Location(path.parent, path.name, Selection())
    return list(location.rows(Wanted(("prompt",), ("label",), "tools")))


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("spell", [lambda value: value, json.dumps], ids=["object", "text"])
def test_a_row_has_only_the_template_kwargs_that_it_sets(tmp_path, ending, spell):
    meant = [{"enable_thinking": False}, {"effort": "low"}, None]
    rows = [{"prompt": "a", "label": "b", "chat_template_kwargs": m and spell(m)} for m in meant]
    found = [row.template_kwargs for row in read(save(tmp_path / f"rows.{ending}", rows))]
    assert found == [{"enable_thinking": False}, {"effort": "low"}, {}]


@pytest.mark.parametrize("cell", ["enable_thinking=false", ["a"], False])
def test_template_kwargs_that_are_no_object_are_refused(tmp_path, cell):
    rows = [{"prompt": "a", "label": "b", "chat_template_kwargs": cell}]
    with pytest.raises(InputError, match="line 1: 'chat_template_kwargs' must be an object"):
        read(save(tmp_path / "rows.jsonl", rows))
