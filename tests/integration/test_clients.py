"""Clients that know nothing of rollmesh but its protos."""

import filecmp
import json
import os
import re
import shutil
import statistics

import pytest

from tests.support.jobs import settings
from tests.support.tools import PATH, ROOT, program, require, run


def start_example(job, tiny, name, *assignments):
    folder = shutil.copytree(
        ROOT / "examples" / name,
        job.folder / name,
        ignore=shutil.ignore_patterns("node_modules", "run", "protos"),
    )
    job.config, job.run_dir = folder / "config.toml", folder / "run"
    small = settings(f"model.name={tiny.folder('llama')}", "optimizer.lr=1e-2", *assignments)
    return folder, job.start("up", *small)


def test_protos_writes_the_contract(job):
    job.command("protos", "out")
    ours = ROOT / "protos/rollmesh/v1"
    same, *_ = filecmp.cmpfiles(ours, job.folder / "out/rollmesh/v1", os.listdir(ours), False)
    assert len(same) == 6
    assert "cannot write in" in job.command("protos", "config.toml", status=2)


def test_the_docs_grpcurl_examples_work_and_the_node_driver_trains(job, tiny):
    npm, node, _ = map(program, ("npm", "node", "grpcurl"))
    folder, launcher = start_example(job, tiny, "node_driver", "run.steps=30")
    router, staleness = (job.services()[name]["address"] for name in ("router", "staleness"))

    export = next(line.strip() for line in launcher.stdout if "export " in line)
    token = run("bash", "-ec", f"{export}; printenv ROLLMESH_BEARER_TOKEN").strip()
    assert token == job.credentials().bearer_token and token not in export
    job.env["ROLLMESH_BEARER_TOKEN"] = token

    env = job.env | {"PATH": PATH, "ROUTER": router, "STALENESS": staleness}
    pages = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    examples = re.findall(r"```sh\n(grpcurl .*?)```", pages, re.S)
    # Each ends with the name of what it asks for.
    outputs = {re.findall(r"\w+", each)[-1]: run("bash", "-ec", each, env=env) for each in examples}
    described, generated, status, workers = (
        outputs[name] for name in ("RouterService", "Generate", "GetStatus", "ListWorkers")
    )
    assert "rpc GenerateStream" in described
    samples = json.loads(generated)["group"]["samples"]
    assert [{"tokenIds", "reward", "supports"} <= sample.keys() for sample in samples] == [True] * 2
    assert json.loads(status)["waitingFor"] == "a driver to acquire capacity tokens"
    assert len(json.loads(workers)["workers"]) == 1

    run(npm, "ci", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder)
    job.command("protos", folder / "protos")
    output = run(
        node, "driver.js", "protos", router, staleness, cwd=folder, env=job.env, timeout=200
    )
    assert output.endswith("finished at version 30\n")
    job.finish(launcher)
    rewards = [line["reward"] for line in job.metrics()]
    assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.3
    assert job.trained_slots() == list(range(60))


@pytest.mark.parametrize(
    ("old", "new"),
    [("  double lease_s = 3;", "  double lease_s = 4;"), ("rpc Renew(", "rpc Extend(")],
)
def test_buf_breaking_guards_the_protos(tmp_path, old, new):
    buf = ROOT / ".venv-protos/bin/buf"
    require(buf.exists(), "buf; run `make protos-check`")
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    check = [buf, "breaking", "--against", ROOT / "tools/protos.binpb"]
    run(*check, cwd=tmp_path)
    proto = tmp_path / "protos/rollmesh/v1/staleness.proto"
    proto.write_text(proto.read_text().replace(old, new))
    run(*check, cwd=tmp_path, status=100)
