"""Asynchronous against synchronous training, when the reward's latency has a long tail.

Each run is a real `rollmesh train` of a tiny random model. Only the reward is simulated: a server
in this process waits, for each group, a log-normal time that its label sets. The time runs from the
start of the first group to the end of the last step. It fails if the audit finds a fault, if a
sample is past the bound, or if a group was scored and not trained.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from benchmarks.common.harness import ROLLMESH, add_set_flag, run_measured, set_flags
from rollmesh.config.load import load_config
from rollmesh.runs.jsonl import read_jsonl
from tests.support.models import llama, save_random_model

SYNCHRONOUS = "synchronous"
# Each has its max_staleness and its lookahead.
VARIANTS = {SYNCHRONOUS: (0, 0), "asynchronous-4": (4, 3), "asynchronous-8": (8, 3)}
SIGMA, LONGEST = 1.0, 16
CONFIG = """
run = { steps = 20, groups_per_step = 16 }
model = { name = "model", dtype = "float32" }
data = { path = "train.jsonl", shuffle = false }
sampling = { group_size = 4, max_new_tokens = 8, top_k = 40 }
reward = { mode = "group", max_concurrent = 256 }
optimizer = { lr = 1e-3 }
rollout = { gpus = [] }
trainer = { gpus = [] }
"""


@dataclass(frozen=True)
class Result:
    """One run's speed, the ages of its samples in steps, and the groups that it wasted."""

    seconds_per_step: float
    mean_age: float
    worst_age: int
    thrown_away: int


async def measure(job: Path, name: str, sets: list[str]) -> Result:
    scored: Counter[str] = Counter()

    async def score(request: web.Request) -> web.Response:
        samples = (await request.json())["samples"]
        scored[samples[0]["prompt"]] += 1
        await asyncio.sleep(float(samples[0]["label"]))
        # No group is flat, so the trainer skips none.
        return web.json_response({"rewards": list(range(len(samples)))})

    app = web.Application()
    app.router.add_post("/", score)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    bound, lookahead = VARIANTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        run, output = Path(scratch, "run"), Path(scratch, "output")
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            sets = [*sets, f"reward.function=http://127.0.0.1:{runner.addresses[0][1]}/"]
            sets += [f"staleness={{max_staleness={bound},lookahead={lookahead}}}"]
            train = [*ROLLMESH, "train", str(job / "config.toml"), "--run-dir", str(run)]
            await asyncio.to_thread(run_measured, [*train, *set_flags(sets)], output)
        finally:
            await runner.cleanup()
        run_measured([*ROLLMESH, "audit", str(run)], output)
        steps, timeline = read_jsonl(run / "metrics.jsonl"), read_jsonl(run / "timeline.jsonl")
        samples = [line for path in run.glob("samples/step-*") for line in read_jsonl(path)]

    began = min(group["started"] for step in timeline for group in step["groups"])
    ages = [sample["step"] - 1 - sample["min_version"] for sample in samples]
    trained = Counter({sample["prompt"] for sample in samples if sample["reward"] is not None})
    result = Result(
        seconds_per_step=(steps[-1]["time"] - began) / len(steps),
        mean_age=statistics.fmean(ages),
        worst_age=max(ages),
        thrown_away=(scored - trained).total(),
    )
    if result.worst_age > bound or scored != trained:
        sys.exit(
            f"{name}: a sample is too old, or the groups scored are not those trained: {result}"
        )
    return result


def write_rows(path: Path, count: int, seed: int, median_s: float) -> None:
    rng = random.Random(seed)
    waits = (median_s * min(rng.lognormvariate(0, SIGMA), LONGEST) for _ in range(count))
    rows = ({"prompt": f"row {number}", "label": str(wait)} for number, wait in enumerate(waits))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def print_table(results: dict[str, list[Result]]) -> None:
    seconds = {
        name: statistics.median(run.seconds_per_step for run in runs)
        for name, runs in results.items()
    }
    print("| Run | Seconds a step | Speed | Mean age | Worst age | Bound | Thrown away |")
    print("|---|---|---|---|---|---|---|")
    for name, runs in results.items():
        cells = [name, f"{seconds[name]:.2f}", f"{seconds[SYNCHRONOUS] / seconds[name]:.1f}x"]
        cells += [f"{statistics.fmean(run.mean_age for run in runs):.1f}"]
        cells += [max(run.worst_age for run in runs), VARIANTS[name][0]]
        cells += [sum(run.thrown_away for run in runs)]
        print(f"| {' | '.join(map(str, cells))} |")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*VARIANTS], default=[*VARIANTS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one a round")
    parser.add_argument("--median-s", type=float, default=0.2, help="of the reward's latency")
    add_set_flag(parser)
    args = parser.parse_args(argv)

    results: dict[str, list[Result]] = {name: [] for name in (SYNCHRONOUS, *args.only)}
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder)
        save_random_model(llama(), job / "model")
        (job / "config.toml").write_text(CONFIG)
        run = load_config(job / "config.toml", [*args.sets, "reward.function=none"]).run
        for seed in args.seeds:
            write_rows(job / "train.jsonl", run.steps * run.groups_per_step, seed, args.median_s)
            for name, runs in results.items():
                runs.append(asyncio.run(measure(job, name, [*args.sets, f"run.seed={seed}"])))
                print(f"seed {seed}, {name}: {runs[-1]}", flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
