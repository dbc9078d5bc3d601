"""Rows of many megabytes: refused by line, or read in bounded memory."""

import tracemalloc

import pytest

from rollmesh.errors import InputError
from tests.unit.data.test_cells import FORMATS, cached, save


@pytest.mark.parametrize("ending", FORMATS)
def test_a_row_that_no_request_can_hold_is_refused_by_line(tmp_path, ending):
    rows = [{"prompt": "a", "label": "b", "tests": "x" * size} for size in (1, 70_000_000)]
    place = {"jsonl": "line 2", "csv": "line 3", "parquet": "row 2"}[ending]
    with pytest.raises(InputError, match=f"{place}: the row is too large"):
        cached(save(tmp_path / f"rows.{ending}", rows))


def test_a_row_with_more_values_than_a_request_takes_is_refused(tmp_path):
    rows = [{"prompt": "a", "label": "b", "grid": [0] * (2**22 + 1)}]
    with pytest.raises(InputError, match=r"line 1: the row is too large: .* values"):
        cached(save(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_large_rows_are_not_all_in_memory_at_once(tmp_path, ending):
    rows = [{"prompt": f"row {n}", "label": "b", "tests": "x" * 2**19} for n in range(96)]
    path = save(tmp_path / f"rows.{ending}", rows)
    tracemalloc.start()
    try:
        assert len(cached(path)) == 96
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()
