"""Tiny versions of the benchmarks that put the services under load. No time is asserted here."""

import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def table(job):
    def run(name, *flags):
        paths = str(Path(__file__).parents[2]), job.env.get("PYTHONPATH")
        job.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        output = job.finish(job.spawn(*flags, program=(sys.executable, "-m", f"benchmarks.{name}")))
        rows = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("| ")]
        head, *rows = ([cell.strip() for cell in row] for row in rows)
        return [dict(zip(head, row, strict=True)) for row in rows]

    return run


def test_long_groups_reach_the_trainers_input_with_their_supports(table):
    (row,) = table("scale.long_groups", "--tokens", "512")
    assert row["Tokens"] == "16 x 512"
    assert float(row["Group, MB"]) > 16 * 512 * 64 * 4 / 1e6


def test_fleet_scale_keeps_its_groups_in_flight_and_cannot_beat_its_workers(table):
    small = "--workers 4 --saturate 4 --in-flight 32 --group-s 0.2 --seconds 1 --rounds 1"
    paced, sped_up = table("scale.fleet_scale", *small.split())
    assert (paced["Their limit"], sped_up["Their limit"]) == ("20", "320")
    assert 0 < int(paced["Groups a second"]) <= 30 and 0 < int(paced["In flight"]) <= 32


def test_routers_sends_the_same_work_through_ours_and_sglangs(table):
    small = "--workers 4 --requests 256 --median-ms 5 --rounds 1 --only rollmesh sglang-router"
    rows = table("scale.routers", *small.split())
    assert [row["Router"] for row in rows] == ["rollmesh", "sglang-router"]
    # Between the system prompt alone, and one cache for all the workers.
    assert all(25 < float(row["Hits, prompts, %"]) < 81.25 for row in rows)


def test_asynchrony_trains_every_scored_group_within_the_bound(table):
    small = "--seeds 0 --only asynchronous-4 --median-s 0.02 --set run={steps=4,groups_per_step=2}"
    synchronous, asynchronous = table("throughput.asynchrony", *small.split())
    assert synchronous["Worst age"] == "0" and 0 < int(asynchronous["Worst age"]) <= 4
    assert synchronous["Thrown away"] == asynchronous["Thrown away"] == "0"
