"""`rollmesh serve`: one service in the foreground."""

import asyncio
import logging
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from rollmesh.config.load import load_config
from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError, RunError
from rollmesh.rpc.channels import is_address
from rollmesh.rpc.retry import describe
from rollmesh.rpc.server import Server
from rollmesh.runs.folder import RunFolder
from rollmesh.runs.record import RunRecord, read_record
from rollmesh.tasks import cancel
from rollmesh_cli.lifeline import Lifeline
from rollmesh_cli.process_setup import keep_torch_out, require_torch

_PEERS = {
    "staleness": (),
    "router": (),
    "trainer": ("staleness",),
    "rollout": ("staleness", "router", "trainer"),
    "driver": ("staleness", "router", "trainer"),
}
_WILDCARDS = ("0.0.0.0:", "[::]:")


@dataclass(frozen=True)
class ServeOptions:
    service: str
    config: Path | None
    sets: Sequence[str]
    unsets: Sequence[str]
    listen: str
    advertise: str | None
    peers: dict[str, str | None]
    run_dir: Path | None
    run_id: str | None
    index: int
    holds: bool
    resume: bool


def run_service(options: ServeOptions, supervisor_fd: int | None) -> int:
    """Returns the exit status."""
    lifeline = None if supervisor_fd is None else Lifeline(supervisor_fd)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for package in ("rollmesh", f"rollmesh_{options.service}"):
        logging.getLogger(package).setLevel(logging.INFO)
    # While a model loads there is nothing to save, and no event loop turning to hear of a signal.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        _check_addresses(options)
        return asyncio.run(_run(options, lifeline))
    except (InputError, RunError) as error:
        if lifeline:
            lifeline.report(error=str(error))
        raise


async def _run(options: ServeOptions, lifeline: Lifeline | None) -> int:
    server = Server(options.listen, options.advertise)
    if lifeline:
        lifeline.report(address=server.address)
    signals: list[int] = []

    def stop(number: int) -> None:
        signals.append(number)
        server.stopping.set()

    async def handle_signals_once_serving() -> None:
        await server.started.wait()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)

    handling = asyncio.create_task(handle_signals_once_serving())
    try:
        await _serve(server, options)
    except grpc.aio.AioRpcError as error:
        raise RunError(f"a call to another service failed: {describe(error)}") from error
    except OSError as error:
        raise RunError(f"the {options.service} service cannot go on: {error}") from error
    finally:
        await cancel(handling)
    return 128 + signals[0] if signals else 0


async def _serve(server: Server, options: ServeOptions) -> None:
    if options.service == "router":
        from rollmesh_router import service as router

        return await router.serve(server, options.run_id)

    config, record = _read_config(options)
    run_id = options.run_id or (record.run_id if record else None)
    assert options.config is not None
    default_dir = options.config.parent if record else options.config.parent / "run"
    folder = RunFolder(options.run_dir or default_dir)
    peers = {name: str(options.peers[name]) for name in _PEERS[options.service]}

    if options.service == "staleness":
        from rollmesh_staleness import service as staleness
        from rollmesh_staleness.model import Limits

        limits = Limits.of(config, holds=options.holds)
        with staleness.open_ledger(
            folder.ledger, limits, run_id, clear_failure=options.resume
        ) as ledger:
            return await staleness.serve(server, ledger)
    if options.service == "driver":
        keep_torch_out()
        from rollmesh_driver import service as driver

        digest = record.data_digest if record else None
        return await driver.serve(server, config, run_id=run_id, data_digest=digest, **peers)

    require_torch()
    if options.service == "rollout":
        from rollmesh_rollout import service as rollout

        return await rollout.serve(server, config, run_id=run_id, index=options.index, **peers)
    from rollmesh_trainer import service as trainer

    return await trainer.serve(server, config, folder, run_id=run_id, **peers)


def _read_config(options: ServeOptions) -> tuple[RunConfig, RunRecord | None]:
    if options.config is None:
        raise InputError(f"the {options.service} service needs --config")
    if options.config.suffix != ".json":
        return load_config(options.config, options.sets, options.unsets), None
    if options.sets or options.unsets:
        raise InputError(
            f"{options.config} is resolved already; --set and --unset need a TOML file"
        )
    record = read_record(options.config)
    return record.config, record


def _check_addresses(options: ServeOptions) -> None:
    for peer in _PEERS[options.service]:
        if options.peers[peer] is None:
            raise InputError(f"the {options.service} service needs --{peer} HOST:PORT")
    addresses = {"listen": options.listen, "advertise": options.advertise, **options.peers}
    for flag, address in addresses.items():
        if address is not None and not is_address(address):
            raise InputError(f"--{flag} must be HOST:PORT; got {address!r}")
    reachable = options.advertise or not options.listen.startswith(_WILDCARDS)
    if options.service == "rollout" and not reachable:
        raise InputError(f"the router cannot call {options.listen}; add --advertise HOST:PORT")
