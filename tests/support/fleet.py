"""A real router in this process, over workers whose requests wait until they are let go."""

import asyncio
from types import SimpleNamespace

from rollmesh import Client, Credentials, v1
from rollmesh.rpc.channels import router_stub
from rollmesh.rpc.server import Server
from rollmesh.utils.aio import Observable, cancel
from rollmesh.v1 import rollout_pb2, router_pb2
from rollmesh.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from rollmesh_rollout.servicer import RolloutServicer
from rollmesh_router import service as router_service
from rollmesh_staleness import service as staleness_service
from rollmesh_staleness.ledger.types import Limits


class BlockingWorker:
    def __init__(self):
        self.started = Observable(())
        self.may_finish = asyncio.Event()

    async def generate(self, request, *, stream_tokens):
        self.started.set((*self.started.value, request.capacity_token))
        await self.may_finish.wait()
        yield v1.GenerateStreamResponse(result=v1.GenerateResponse(response_tokens=1))


async def start(stack, serve, *arguments, **keywords):
    server = Server("127.0.0.1:0", Credentials())
    stack.push_async_callback(cancel, asyncio.create_task(serve(server, *arguments, **keywords)))
    await server.started.wait()
    return server


async def start_fleet(stack, count):
    """A real router, and real servicers around blocking workers."""
    router = await start(stack, router_service.serve, staleness=None, run_id="run")
    stub = router_stub(await stack.enter_async_context(router.connect(router.address)))
    workers, servicers, servers = [BlockingWorker() for _ in range(count)], [], []
    for worker in workers:
        server = Server("127.0.0.1:0", Credentials())
        servers.append(server)
        servicers.append(RolloutServicer(worker))
        add_RolloutServiceServicer_to_server(servicers[-1], server.grpc)
        await stack.enter_async_context(server.serving(rollout_pb2.DESCRIPTOR))
        await stub.Register(router_pb2.RegisterRequest(run_id="run", address=server.address))
    client = await stack.enter_async_context(Client(router=router.address))
    while len(await client.workers()) < count:
        await asyncio.sleep(0.01)
    return SimpleNamespace(
        router=router,
        stub=stub,
        client=client,
        workers=workers,
        servicers=servicers,
        servers=servers,
    )


async def start_ledger(stack, tmp_path, tokens=1):
    """With a budget of `tokens` capacity tokens, and one attempt for each slot."""
    sizes = dict.fromkeys(("groups_per_step", "max_concurrent_groups"), tokens)
    ones = dict.fromkeys(("steps", "max_attempts", "max_fruitless_groups"), 1)
    rest = {"lease_s": 600, "group_timeout_s": 600, **sizes}
    budget = Limits(max_staleness=0, lookahead=0, on_straggler="wait", **ones, **rest)
    opened = staleness_service.open_ledger(tmp_path / "ledger", budget, "run", clear_failure=False)
    ledger = stack.enter_context(opened)
    ledger.publish(ledger.take_epoch("trainer"), 0, "d")
    return await start(stack, staleness_service.serve, ledger), ledger
