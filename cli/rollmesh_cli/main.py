"""The commands and their flags. Each imports what it needs, so that none starts slowly."""

import asyncio
import io
import json
import logging
import signal
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import rollmesh
from rollmesh.errors import InputError, RunError
from rollmesh.runs.run_dir import RunDir
from rollmesh.utils.redaction import redact_text, secrets_in
from rollmesh_cli.runtime.command_line import hide_secrets
from rollmesh_cli.runtime.gc import collect_rarely
from rollmesh_cli.ui.terminal import printable

if TYPE_CHECKING:
    from rollmesh.config.resolve import RunConfig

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
RunDirOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The run's folder. Default: run/ beside the config."),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Continue the run in that folder, if it has one.")
]
AcceptChanges = Annotated[
    bool,
    typer.Option(
        "--accept-changes",
        envvar="ROLLMESH_ACCEPT_CHANGES",
        help="Resume though the model's files, your code or the data's rows have changed.",
    ),
]
RunDirPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]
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


class SampleOrder(StrEnum):
    BEST = "best"
    WORST = "worst"


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"rollmesh {rollmesh.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Typer takes the flags that go before a command from here."""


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
    from rollmesh_cli.runtime.setup import keep_torch_out

    keep_torch_out()
    from rollmesh_cli.commands.demo import run_demo

    if resume and run_dir is None:
        raise InputError("--resume needs the --run-dir of the demo to continue")
    run_dir = run_dir or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    raise typer.Exit(run_demo(run_dir, sets or (), unsets or (), resume=resume))


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a config, data and a reward file to start from."""
    from rollmesh_cli.commands.init import write_starter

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
    """Validate the config and the data, and try rewards and agents, without loading weights."""
    config = _load_job(path, sets, unsets)
    from rollmesh_cli.commands.check.job import check_job, print_as_json, print_summary
    from rollmesh_cli.commands.check.rewards import try_job

    # Without data, it is a job for `up`.
    data = asyncio.run(check_job(config, with_driver=config.data is not None))
    trials = asyncio.run(try_job(config, data))
    for warning in trials.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if as_json:
        print_as_json(config, data)
    else:
        print_summary(config, data, trials.facts)


@app.command()
def score(
    reward: Annotated[
        str, typer.Argument(metavar="REWARD", help="A built-in, file.py:name, module:name or URL.")
    ],
    path: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="JSON lines of response, label, prompt and metadata."),
    ],
    style: Annotated[
        str | None, typer.Option(metavar="NAME", help="native, trl, verl, slime or areal.")
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="per_sample, or group: adjacent lines of one prompt."),
    ] = None,
    kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="The function's keyword arguments.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="The reward's entry in a returned dict.")
    ] = None,
    headers_env: Annotated[
        str | None, typer.Option(metavar="JSON", help="Each HTTP header's environment variable.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A withheld variable that it does get.")
    ] = None,
    timeout_s: Annotated[float | None, typer.Option(metavar="S", help="For one call.")] = None,
    retries: Annotated[int | None, typer.Option(metavar="N", help="Of a failed call.")] = None,
    label_column: Annotated[
        str, typer.Option(metavar="NAME", help="The label's name for a TRL or AReaL function.")
    ] = "label",
) -> None:
    """Score a file of answers with a reward, and print a JSON line for each. Needs no model."""
    from rollmesh_cli.commands.score import parse_table, reward_from_flags, score_file

    flags = {
        "style": style,
        "mode": mode,
        "kwargs": parse_table(kwargs, "--kwargs"),
        "key": key,
        "headers_env": parse_table(headers_env, "--headers-env"),
        "env": env or None,
        "timeout_s": timeout_s,
        "retries": retries,
    }
    hide_secrets(secrets_in([reward, flags]))
    # Each failure is printed once, with its line.
    logging.getLogger("rollmesh.rewards").setLevel(logging.ERROR)
    asyncio.run(score_file(reward_from_flags(reward, flags), path, label_column))


@app.command()
def train(
    path: ConfigPath,
    run_dir: RunDirOption = None,
    resume: Resume = False,
    accept_changes: AcceptChanges = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    """Start the mesh on free loopback ports, and train to the end."""
    _launch(path, run_dir, sets, unsets, resume=resume, accept=accept_changes, with_driver=True)


@app.command()
def up(
    path: ConfigPath,
    run_dir: RunDirOption = None,
    resume: Resume = False,
    accept_changes: AcceptChanges = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    """Start the mesh without the driver and its evaluations, for a client of your own."""
    _launch(path, run_dir, sets, unsets, resume=resume, accept=accept_changes, with_driver=False)


@app.command("eval")
def eval_command(
    path: ConfigPath,
    model: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Or a hub id. Default: model.name.")
    ] = None,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the samples and the logs there.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
    sets: Sets = None,
    unsets: Unsets = None,
) -> None:
    """Run the config's evaluations alone, with pass@k."""
    if model is not None:
        # A path on the command line is relative to the shell's folder, not to the config's.
        is_folder = Path(model).exists() or model.startswith(".")
        name = str(Path(model).absolute()) if is_folder else model
        sets = [*(sets or ()), f"model.name={json.dumps(name, ensure_ascii=False)}"]
        # The config's revision is one of the config's model.
        unsets = [*(unsets or ()), "model.revision"]
    config = _load_job(path, sets, unsets)
    from rollmesh_cli.commands.eval import evaluate

    raise typer.Exit(evaluate(config, run_dir, as_json=as_json))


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
    clock_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one service in the foreground: staleness, router, rollout, trainer or driver."""
    from rollmesh_cli.commands.serve_options import ServeOptions
    from rollmesh_cli.runtime.service import run_service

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
        share_cores=share_cores,
        log_level=log_level,
    )
    raise typer.Exit(run_service(options, supervisor_fd, clock_fd))


@app.command()
def status(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET", help="A run's folder, or its router's or staleness service's address."
        ),
    ],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For an address: the job's [security].")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a live run's version, capacity tokens and workers, and what it waits for."""
    from rollmesh_cli.commands.status import show_status

    show_status(target, _load_job(config, None, None) if config else None, as_json=as_json)


@app.command()
def samples(
    run_dir: RunDirPath,
    step: Annotated[
        str | None,
        typer.Option(metavar="N|A-B", help="Default: the last, or with another filter, all."),
    ] = None,
    slot: Annotated[int | None, typer.Option(metavar="N", min=0, help="One group.")] = None,
    min_reward: Annotated[float | None, typer.Option(metavar="R", help="Inclusive.")] = None,
    max_reward: Annotated[float | None, typer.Option(metavar="R", help="Inclusive.")] = None,
    sort: Annotated[SampleOrder | None, typer.Option(help="Order by reward.")] = None,
    dropped: Annotated[
        bool, typer.Option("--dropped", help="Groups that were filtered or grew too old.")
    ] = False,
    evaluation: Annotated[
        str | None, typer.Option("--eval", metavar="NAME", help="An evaluation's samples.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="0 is no limit. Default: 64, and 0 with --json."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Read a run's samples, by step, reward or slot."""
    from rollmesh_cli.commands.samples import Selection, show_samples

    limit = (0 if as_json else 64) if limit is None else min(limit, sys.maxsize - 1)
    selection = Selection(step, slot, min_reward, max_reward, dropped, evaluation, sort, limit)
    show_samples(RunDir(run_dir), selection, as_json=as_json)


@app.command()
def report(run_dir: RunDirPath) -> None:
    """Write DIR/report.html: one self-contained page of curves and samples."""
    from rollmesh_cli.commands.report.page import write_report

    write_report(RunDir(run_dir))
    print(f"Wrote {RunDir(run_dir).report}")


@app.command()
def audit(
    run_dir: RunDirPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Check the ledger against what was trained. Exit 1 if anything is lost, doubled or too old."""
    from rollmesh_cli.commands.audit import show_audit

    raise typer.Exit(show_audit(RunDir(run_dir), as_json=as_json))


@app.command()
def protos(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write the .proto files, for clients in other languages."""
    from rollmesh_cli.commands.protos import write_protos

    print(*write_protos(folder), sep="\n")


@app.command()
def health(address: Annotated[str, typer.Argument(metavar="HOST:PORT")]) -> None:
    """Exit 0 if a gRPC health check, without TLS, says SERVING."""
    from rollmesh_cli.commands.health import require_serving

    require_serving(address)
    print("SERVING")


def _load_job(path: Path, sets: list[str] | None, unsets: list[str] | None) -> "RunConfig":
    from rollmesh.config.load import load_config
    from rollmesh_cli.runtime.setup import keep_torch_out

    keep_torch_out()
    config = load_config(path, sets or (), unsets or ())
    hide_secrets(secrets_in(config.model_dump(mode="json")))
    return config


def _launch(
    path: Path,
    run_dir: Path | None,
    sets: list[str] | None,
    unsets: list[str] | None,
    *,
    resume: bool,
    accept: bool,
    with_driver: bool,
) -> None:
    config = _load_job(path, sets, unsets)
    from rollmesh_cli.launcher.job import launch

    folder = run_dir or path.parent / "run"
    raise typer.Exit(
        launch(config, folder, resume=resume, with_driver=with_driver, accept_changes=accept)
    )


def main() -> None:
    collect_rarely()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rollmesh")
    except (InputError, RunError) as error:
        print(f"error: {printable(redact_text(str(error)))}", file=sys.stderr)
        sys.exit(error.exit_status)
