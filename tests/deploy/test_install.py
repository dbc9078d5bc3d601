"""The package, installed outside the checkout."""

import sys

import pytest

from tests.support.jobs import settings
from tests.support.tools import ROOT, run


@pytest.mark.timeout(1200)
def test_a_wheel_and_a_git_url_both_run_the_demo(job, tiny):
    here, programs = job.folder, job.folder / "venv" / "bin"
    rollmesh = [programs / "rollmesh"]
    install = [programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]

    def run_demo():
        flags = settings(f"model.name={tiny.folder('llama')}", "run.steps=2")
        output = job.finish(job.spawn("demo", *flags, program=rollmesh))
        assert output.count("before:") == output.count("after:") == 4

    # `build` makes the wheel from the sdist, which tests both.
    run(sys.executable, "-m", "build", "--outdir", here / "dist", ROOT, cwd=here)
    (wheel,) = here.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", programs.parent, cwd=here)

    run(*install, wheel, cwd=here)
    assert "torch" not in run(programs / "pip", "freeze", cwd=here)
    small = "rollmesh_driver.service, rollmesh_router.service, rollmesh_staleness.service"
    run(programs / "python", "-c", f"from rollmesh import Client; import {small}", cwd=here)
    job.finish(job.spawn("check", job.config, program=rollmesh))
    assert job.finish(job.spawn("protos", "out", program=rollmesh)).count(".proto\n") == 6
    assert "rollmesh[train]" in job.finish(job.spawn("demo", program=rollmesh), status=2)

    run(*install, f"{wheel}[train]", cwd=here)
    run_demo()

    # A repository of the working tree, so that neither an older commit nor ignored files count.
    git = [
        "git",
        f"--git-dir={here / 'origin.git'}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test",
    ]
    run(*git, "init", "--bare", cwd=here)
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "commit", "--no-gpg-sign", "--message=Snapshot", cwd=ROOT)
    run(programs / "pip", "uninstall", "--yes", "rollmesh", cwd=here)
    run(*install, f"rollmesh[train] @ git+file://localhost{here / 'origin.git'}", cwd=here)
    run_demo()
    first, _ = here.glob("runs/demo-*/final/model.safetensors")
    job.finish(job.spawn("report", first.parents[1], program=rollmesh))
    missing = job.spawn("demo", *settings("run.report_to=wandb"), program=rollmesh)
    assert "pip install wandb" in job.finish(missing, status=2)
