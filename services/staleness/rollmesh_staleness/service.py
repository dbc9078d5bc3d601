"""Puts the staleness service together."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NoReturn

from prometheus_client.core import Metric

from rollmesh.errors import InputError
from rollmesh.files import exclusive_lock
from rollmesh.rpc.server import Server
from rollmesh.tasks import race
from rollmesh.telemetry.metrics import Computed
from rollmesh.v1 import staleness_pb2
from rollmesh.v1.staleness_pb2_grpc import add_StalenessServiceServicer_to_server
from rollmesh_staleness.ledger import Ledger
from rollmesh_staleness.metrics import read_ledger
from rollmesh_staleness.model import Limits
from rollmesh_staleness.runner import LedgerRunner
from rollmesh_staleness.servicer import StalenessServicer
from rollmesh_staleness.store import LedgerStore

_TICK_S = 0.25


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
    # A scrape gets the last reading, so that it never touches the ledger from its own thread.
    reading: list[Metric] = []
    Computed(server.registry, lambda: reading)

    def tick(ledger: Ledger) -> list[Metric]:
        ledger.expire_leases()
        return list(read_ledger(ledger, servicer.peers))

    async def keep_ticking() -> NoReturn:
        nonlocal reading
        while True:
            reading = await runner.apply(tick)
            await asyncio.sleep(_TICK_S)

    async with server.serving(staleness_pb2.DESCRIPTOR):
        await race(runner.work(), keep_ticking(), server.stopping.wait())
