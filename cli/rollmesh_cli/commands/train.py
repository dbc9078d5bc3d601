"""`rollmesh train` and `rollmesh up`: run a job on a mesh of this machine."""

import time
from pathlib import Path

import typer

from rollmesh.config.resolve import RunConfig
from rollmesh.plugins.environment import secret_variables
from rollmesh_cli.commands.flags import (
    AcceptChanges,
    ConfigPath,
    Resume,
    RunDirOption,
    Sets,
    Unsets,
    load_job,
)
from rollmesh_cli.launcher.job_control import pausable
from rollmesh_cli.launcher.spawner import Spawner
from rollmesh_cli.runtime.setup import keep_torch_out


def train_command(
    context: typer.Context,
    path: ConfigPath,
    run_dir: RunDirOption = None,
    resume: Resume = False,
    accept_changes: AcceptChanges = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    config, run_dir = load_job(path, sets, unsets), run_dir or path.parent / "run"
    raise typer.Exit(
        launch(
            context.obj,
            config,
            run_dir,
            resume=resume,
            with_driver=True,
            accept_changes=accept_changes,
        )
    )


def up_command(
    context: typer.Context,
    path: ConfigPath,
    run_dir: RunDirOption = None,
    resume: Resume = False,
    accept_changes: AcceptChanges = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    config, run_dir = load_job(path, sets, unsets), run_dir or path.parent / "run"
    raise typer.Exit(
        launch(
            context.obj,
            config,
            run_dir,
            resume=resume,
            with_driver=False,
            accept_changes=accept_changes,
        )
    )


def launch(
    spawner: Spawner,
    config: RunConfig,
    run_dir: Path,
    *,
    resume: bool,
    with_driver: bool,
    accept_changes: bool = False,
) -> int:
    """Run a job to its end, and return the exit status."""
    started = time.monotonic()
    keep_torch_out()
    with pausable() as clock:
        spawner.configure(config, secret_variables(config.rewards.values()), clock.descriptor)
        # Only now, so that the services' imports run beside the launcher's own.
        from rollmesh_cli.launcher.job import run_job

        return run_job(
            config,
            run_dir,
            spawner,
            started,
            resume=resume,
            with_driver=with_driver,
            accept_changes=accept_changes,
        )
