"""Work that outlives its caller."""

import asyncio
import gc

import pytest

from rollmesh.errors import FailedPrecondition
from rollmesh.utils.aio import cancel, shield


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
