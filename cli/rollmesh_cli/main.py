"""The commands and their flags. Each imports what it needs, so that none starts slowly."""

import asyncio
import signal
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rollmesh.config.load import load_config
from rollmesh.errors import InputError, RunError
from rollmesh_cli.process_setup import keep_torch_out
from rollmesh_cli.terminal import printable

app = typer.Typer(
    help="Asynchronous reinforcement learning for language models, as a mesh of gRPC services.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML config file.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set section.key, or eval.NAME.key."),
]
Unsets = Annotated[
    list[str] | None,
    typer.Option("--unset", metavar="KEY", help="Remove a key or a table, before any --set."),
]
RunDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The run's folder. Default: run/ beside the config."),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Continue the run in that folder, if it has one.")
]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where that peer listens.")]


class ServiceName(StrEnum):
    STALENESS = "staleness"
    ROUTER = "router"
    ROLLOUT = "rollout"
    TRAINER = "trainer"
    DRIVER = "driver"


@app.command()
def demo(
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: a new folder under runs/.")
    ] = None,
    resume: Resume = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    """Teach SmolLM2-135M-Instruct a small task, in a few minutes on a CPU."""
    keep_torch_out()
    from rollmesh_cli.demo import run_demo

    if resume and run_dir is None:
        raise InputError("--resume needs the --run-dir of the demo to continue")
    run_dir = run_dir or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    raise typer.Exit(run_demo(run_dir, sets or (), unsets or (), resume=resume))


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a config, data and a reward file to start from."""
    from rollmesh_cli.starter import write_starter

    written = write_starter(folder)
    print(f"Wrote {', '.join(written)} in {folder}. Next:\n")
    print(f"  rollmesh check {folder / 'config.toml'}\n  rollmesh train {folder / 'config.toml'}")


@app.command()
def check(
    path: ConfigPath,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the resolved config and the rows.")
    ] = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    """Validate the config, the data and the rewards, without loading weights."""
    config = load_config(path, sets or (), unsets or ())
    keep_torch_out()
    from rollmesh_cli.check import check_job, print_as_json, print_summary

    # Without data or a reward, it is a job for `up`.
    with_driver = config.data is not None and config.training_reward is not None
    data = asyncio.run(check_job(config, with_driver=with_driver))
    (print_as_json if as_json else print_summary)(config, data)


@app.command()
def train(
    path: ConfigPath,
    run_dir: RunDir = None,
    resume: Resume = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    """Start the mesh on free loopback ports, and train to the end."""
    _launch(path, run_dir, sets, unsets, resume=resume, with_driver=True)


@app.command()
def up(
    path: ConfigPath,
    run_dir: RunDir = None,
    resume: Resume = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    """Start the mesh without the driver and its evaluations, for a client of your own."""
    _launch(path, run_dir, sets, unsets, resume=resume, with_driver=False)


@app.command()
def serve(
    service: Annotated[ServiceName, typer.Argument(metavar="SERVICE", help="Which to run.")],
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A TOML config, or a run.json. The router needs none."),
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = "127.0.0.1:0",
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where peers reach it. Default: where it listens."),
    ] = None,
    staleness: Address = None,
    router: Address = None,
    trainer: Address = None,
    run_dir: RunDir = None,
    run_id: Annotated[
        str | None, typer.Option(help="Serve only this run. Default: the ledger's.")
    ] = None,
    index: Annotated[
        int, typer.Option(min=0, help="rollout: picks this worker's entry of rollout.gpus.")
    ] = 0,
    holds: Annotated[
        bool, typer.Option(help="staleness: hold versions for the config's evaluations.")
    ] = True,
    resume: Annotated[
        bool, typer.Option("--resume", help="staleness: let a run that has failed go on.")
    ] = False,
    sets: Sets = None,
    unsets: Unsets = None,
    supervisor_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one service in the foreground: staleness, router, rollout, trainer or driver."""
    from rollmesh_cli.serve import ServeOptions, run_service

    options = ServeOptions(
        service=service.value,
        config=config,
        sets=sets or (),
        unsets=unsets or (),
        listen=listen,
        advertise=advertise,
        peers={"staleness": staleness, "router": router, "trainer": trainer},
        run_dir=run_dir,
        run_id=run_id,
        index=index,
        holds=holds,
        resume=resume,
    )
    raise typer.Exit(run_service(options, supervisor_fd))


def _launch(
    path: Path,
    run_dir: Path | None,
    sets: list[str] | None,
    unsets: list[str] | None,
    *,
    resume: bool,
    with_driver: bool,
) -> None:
    config = load_config(path, sets or (), unsets or ())
    keep_torch_out()
    from rollmesh_cli.launch import launch

    folder = run_dir or path.parent / "run"
    raise typer.Exit(launch(config, folder, resume=resume, with_driver=with_driver))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="rollmesh")
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
