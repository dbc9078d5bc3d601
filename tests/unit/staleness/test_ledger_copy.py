"""The ledger grows with the run, so neither side may hold its copy in memory."""

import asyncio
import tracemalloc
from contextlib import closing

from rollmesh import Credentials
from rollmesh.rpc.server import Server
from rollmesh.utils.aio import race
from rollmesh_staleness import service
from rollmesh_staleness.ledger.types import Limits, State, Token
from rollmesh_staleness.storage.sqlite import LedgerStore
from rollmesh_trainer.staleness_client import StalenessClient


async def test_a_large_ledger_is_copied_whole_in_little_memory(job, tmp_path):
    server, copy = Server("127.0.0.1:0", Credentials()), tmp_path / "copy.sqlite"
    tokens = [Token(f"{n}", "", n, 0, 0, 0, State.EXPIRED, None, "x" * 2000) for n in range(5000)]

    async def peak_of_a_copy():
        await server.started.wait()
        async with server.connect(server.address) as channel:
            client = await StalenessClient.take_over(channel, None, asyncio.Event())
            tracemalloc.start()
            try:
                await client.copy_to(copy)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    limits = Limits.of(job.load(), holds=False)
    with service.open_ledger(
        tmp_path / "ledger.sqlite", limits, None, clear_failure=False
    ) as ledger:
        for token in tokens:
            ledger.store.save_token(token)
        ledger.store.commit()
        peak = await race(peak_of_a_copy(), service.serve(server, ledger))
    assert peak < copy.stat().st_size / 10
    with closing(LedgerStore(copy)) as store:
        assert store.all_tokens() == tokens
