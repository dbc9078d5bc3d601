"""The asyncio helpers, and what becomes of their work when the caller is cancelled."""

import asyncio
import gc
import itertools

import pytest

from rollmesh.errors import FailedPrecondition
from rollmesh.utils.aio import cancel, gather_or_cancel, race, shield


@pytest.mark.parametrize(("kind", "is_logged"), [(FailedPrecondition, False), (KeyError, True)])
async def test_work_ends_without_its_caller_and_only_a_crash_is_logged(kind, is_logged, caplog):
    begun, allowed, ended = (asyncio.Event() for _ in range(3))

    async def work():
        begun.set()
        await allowed.wait()
        ended.set()
        raise kind("it came too late")

    caller = asyncio.create_task(shield(work()))
    await begun.wait()
    await cancel(caller)
    allowed.set()
    await ended.wait()
    del caller
    await asyncio.sleep(0)
    gc.collect()
    assert ("it came too late" in caplog.text) == is_logged
    with pytest.raises(kind):
        await shield(work())


async def fail():
    raise KeyError


@pytest.mark.parametrize("helper", [race, gather_or_cancel])
async def test_a_cancellation_is_not_lost_to_an_error_that_comes_with_it(helper):
    for turns in itertools.count(1):
        caller = asyncio.create_task(helper(fail(), asyncio.Future()))
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = caller.cancel()
        await asyncio.gather(caller, return_exceptions=True)
        assert caller.cancelled() == was_running, f"after {turns} turns of the loop"
        if not was_running:
            break


async def test_gathered_results_keep_their_order_and_the_first_error_cancels_the_rest():
    assert await gather_or_cancel(asyncio.sleep(0.01, "slow"), asyncio.sleep(0, 1)) == ["slow", 1]
    endless = asyncio.Future()
    with pytest.raises(KeyError):
        await gather_or_cancel(endless, fail())
    assert endless.cancelled()
