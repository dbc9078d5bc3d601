"""Requests that share a call."""

import asyncio

from rollmesh.rpc.batching import Batcher
from rollmesh.utils.aio import Observable


async def test_what_is_asked_during_a_call_shares_the_next_even_if_its_sender_is_cancelled():
    sent, may_respond = Observable([]), asyncio.Semaphore(0)

    async def send(items):
        sent.set([*sent.value, "".join(items)])
        await may_respond.acquire()
        if "x" in items:
            raise LookupError
        return [item.upper() for item in items]

    batcher = Batcher(send)
    a, b, c, d = (asyncio.create_task(batcher.ask(item)) for item in "abcd")
    await asyncio.sleep(0)
    may_respond.release()
    await sent.until(lambda calls: len(calls) == 2)
    b.cancel()
    await sent.until(lambda calls: len(calls) == 3)
    failing = asyncio.gather(*map(batcher.ask, "xy"), return_exceptions=True)
    await asyncio.sleep(0)
    for _ in range(2):
        may_respond.release()
    assert await asyncio.gather(a, c, d) == ["A", "C", "D"]
    assert [type(error) for error in await failing] == [LookupError] * 2
    assert sent.value == ["a", "bcd", "cd", "xy"]
