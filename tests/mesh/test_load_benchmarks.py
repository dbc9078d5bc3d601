"""Tiny versions of the benchmarks that put the services under load. No time is asserted here."""

import sys
from pathlib import Path

import pytest


@pytest.fixture
def table(job):
    def run(name, *flags):
        job.env["PYTHONPATH"] = str(Path(__file__).parents[2])
        output = job.finish(job.spawn(*flags, program=(sys.executable, "-m", f"benchmarks.{name}")))
        rows = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("| ")]
        head, *rows = ([cell.strip() for cell in row] for row in rows)
        return [dict(zip(head, row, strict=True)) for row in rows]

    return run


def test_long_groups_reach_the_trainers_input_with_their_supports(table):
    (row,) = table("long_groups", "--tokens", "512")
    assert row["Tokens"] == "16 x 512"
    assert float(row["Group, MB"]) > 16 * 512 * 64 * 4 / 1e6
