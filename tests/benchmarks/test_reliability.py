"""Tiny versions of the chaos and soak benchmarks. No time is asserted here."""

import re
import sys
from pathlib import Path

import pytest

from benchmarks.reliability import soak
from benchmarks.reliability.chaos.attack import NO_FAULT
from benchmarks.reliability.chaos.scenarios import SCENARIOS, SHORT


@pytest.fixture
def rows_of(job, tiny):
    def run(name, *flags):
        job.env["PYTHONPATH"] = str(Path(__file__).parents[2])
        flags += ("--model", tiny.folder("llama"), "--keep", job.folder / "kept")
        output = job.finish(job.spawn(*flags, program=(sys.executable, "-m", f"benchmarks.{name}")))
        assert not job.processes()
        return [row.split(" | ") for row in re.findall(r"^\| (.*) \|$", output, re.M)]

    return run


def test_a_short_chaos_run_strikes_every_fault_and_loses_nothing(rows_of):
    header, run, _, *kinds = rows_of("reliability.chaos", "--only", "short")
    figures = dict(zip(header, run, strict=True))
    assert [figures[name] for name in ("Lost", "Doubled", "Too old")] == ["0"] * 3
    assert int(figures["Steps"]) >= 3 * int(figures["Faults"]) == 3 * len(SHORT.faults)
    assert {kind for kind, *_ in kinds} == {NO_FAULT, *(fault.kind for fault in SHORT.faults)}


def test_the_full_chaos_run_has_two_hundred_faults():
    assert sum(len(scenario.faults) for scenario in SCENARIOS.values()) >= 200


def test_a_short_soak_reads_every_service_and_finds_it_flat(rows_of):
    flags = ["--steps", "120", "--every-s", "0.1", "--untimed"]
    _, *rows = rows_of("reliability.soak", *flags, "--set", "trainer.checkpoint_every=10")
    early = {(owner, unit): float(value) for owner, unit, value, *_ in rows}
    for name in ("launcher", "staleness", "router", "trainer", "driver", "rollout-0"):
        assert early[name, "MB"] > 30 and early[name, "open files"] > 5
    assert early["trainer", "journal kB"] > 1


@pytest.mark.parametrize(
    ("unit", "start", "growth"),
    [
        ("MB", 400, 0.003),
        ("open files", 25, 1 / 500),
        ("threads", 15, 1 / 500),
        ("journal kB", 100, 0.05),
        ("ms a step", 50, 0.004),
    ],
)
def test_the_soak_fails_on_a_slow_leak_and_not_on_a_sawtooth(unit, start, growth):
    def readings(growth):
        return {("trainer", unit): [(n, start + n % 50 / 20 + n * growth) for n in range(5000)]}

    soak.report(list(soak.trends(readings(0), 5000)))
    with pytest.raises(SystemExit, match=f"These grew: {unit} of trainer"):
        soak.report(list(soak.trends(readings(growth), 5000)))
