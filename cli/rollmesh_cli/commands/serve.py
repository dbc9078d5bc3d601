"""`rollmesh serve`: one service in the foreground."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rollmesh_cli.commands.flags import AcceptChanges, RunDirOption, Sets, Unsets
from rollmesh_cli.runtime.service import run_service
from rollmesh_cli.runtime.service_options import ServeOptions

Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where that peer listens.")]


class ServiceName(StrEnum):
    STALENESS = "staleness"
    ROUTER = "router"
    ROLLOUT = "rollout"
    TRAINER = "trainer"
    DRIVER = "driver"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


def serve_command(
    service: Annotated[ServiceName, typer.Argument(metavar="SERVICE", help="Which to run.")],
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A TOML config, or a run.json. Optional for the router."),
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = "127.0.0.1:0",
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where peers reach it. Default: its own address."),
    ] = None,
    metrics: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where Prometheus finds /metrics.")
    ] = "127.0.0.1:0",
    health: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="A second port, for health checks without TLS."),
    ] = None,
    private_network: Annotated[
        bool,
        typer.Option(
            "--private-network",
            envvar="ROLLMESH_PRIVATE_NETWORK",
            help="Listen beyond loopback with neither TLS nor a bearer token.",
        ),
    ] = False,
    staleness: Address = None,
    router: Address = None,
    trainer: Address = None,
    run_dir: RunDirOption = None,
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
    accept_changes: AcceptChanges = False,
    share_cores: Annotated[
        bool,
        typer.Option("--share-cores", help="The trainer and rollout.workers share this machine."),
    ] = False,
    log_level: Annotated[
        LogLevel, typer.Option(envvar="ROLLMESH_LOG_LEVEL", help="warning omits lines per group.")
    ] = LogLevel.INFO,
    sets: Sets = None,
    unsets: Unsets = None,
    supervisor_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    inputs_checked: Annotated[bool, typer.Option("--inputs-checked", hidden=True)] = False,
    clock_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    options = ServeOptions(
        service=service.value,
        config=config,
        sets=sets or (),
        unsets=unsets or (),
        listen=listen,
        advertise=advertise,
        metrics=metrics,
        health=health,
        private_network=private_network,
        peers={"staleness": staleness, "router": router, "trainer": trainer},
        run_dir=run_dir,
        run_id=run_id,
        index=index,
        holds=holds,
        resume=resume,
        accept_changes=accept_changes,
        inputs_checked=inputs_checked,
        share_cores=share_cores,
        log_level=log_level,
    )
    raise typer.Exit(run_service(options, supervisor_fd, clock_fd))
