"""Puts the staleness service together."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NoReturn

from rollmesh.errors import InputError
from rollmesh.files import exclusive_lock
from rollmesh.rpc.server import Server
from rollmesh.tasks import race
from rollmesh.v1 import staleness_pb2
from rollmesh.v1.staleness_pb2_grpc import add_StalenessServiceServicer_to_server
from rollmesh_staleness.ledger import Ledger
from rollmesh_staleness.model import Limits
from rollmesh_staleness.runner import LedgerRunner
from rollmesh_staleness.servicer import StalenessServicer
from rollmesh_staleness.store import LedgerStore

_EXPIRY_INTERVAL_S = 0.25


@contextmanager
def open_ledger(
    path: Path, limits: Limits, run_id: str | None, *, clear_failure: bool
) -> Iterator[Ledger]:
    """Open or create a ledger. If it refuses the limits, it stays as it was."""
    taken = f"another staleness service is using {path}"
    with exclusive_lock(path.with_suffix(".lock"), taken), closing(LedgerStore(path)) as store:
        ledger = Ledger(store, limits, time.monotonic, new_run_id=run_id or uuid.uuid4().hex)
        if run_id not in (None, ledger.run.run_id):
            raise InputError(f"{path} belongs to the run {ledger.run.run_id}, not to {run_id}")
        if clear_failure:
            ledger.clear_failure()
        store.commit()
        yield ledger


async def serve(server: Server, ledger: Ledger) -> None:
    runner = LedgerRunner(ledger)
    servicer = StalenessServicer(runner, ledger.store, server.stopping)
    add_StalenessServiceServicer_to_server(servicer, server.grpc)
    async with server.serving(staleness_pb2.DESCRIPTOR):
        await race(runner.work(), _expire_leases(runner), server.stopping.wait())


async def _expire_leases(runner: LedgerRunner) -> NoReturn:
    while True:
        await asyncio.sleep(_EXPIRY_INTERVAL_S)
        await runner.apply(Ledger.expire_leases)
