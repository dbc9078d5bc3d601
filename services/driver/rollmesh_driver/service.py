"""Puts the driver together. Its server offers health checking and reflection only."""

import asyncio

from rollmesh.client import Client
from rollmesh.config.resolve import RunConfig
from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, RunError
from rollmesh.rpc.channels import staleness_stub
from rollmesh.rpc.retry import PATIENCE_S
from rollmesh.rpc.server import Server
from rollmesh.rpc.watch import follow_run, is_over
from rollmesh.tasks import Watched, race
from rollmesh.v1 import staleness_pb2
from rollmesh_driver.evaluation import Evaluator
from rollmesh_driver.metrics import DriverMetrics
from rollmesh_driver.requests import Requests
from rollmesh_driver.training import TrainingLoop

_FLEET_POLL_S = 0.1


def require_reward(config: RunConfig) -> None:
    if config.training_reward is None:
        raise InputError(
            'reward.function is "none", so nothing would score the samples; '
            "that is for `rollmesh up`, where your own client scores them"
        )


async def serve(
    server: Server,
    config: RunConfig,
    *,
    staleness: str,
    router: str,
    trainer: str,
    run_id: str | None,
    data_digest: str | None,
) -> None:
    require_reward(config)
    data = load_run_data(config, Tokenizer(config.model.source))
    if data_digest not in (None, data.training.digest()):
        raise InputError("the rows of data.path have changed since the run began")

    async with (
        Client(
            router=router,
            staleness=staleness,
            run_id=run_id,
            patience_s=PATIENCE_S,
            credentials=server.credentials,
        ) as client,
        server.connect(staleness) as staleness_channel,
        server.connect(trainer) as trainer_channel,
        server.serving(),
    ):
        # Leases taken while the workers still load would spend their time for nothing.
        await race(_first_worker(client), server.stopping.wait())
        if server.stopping.is_set():
            return
        requests = Requests(config, data, await client.run_id())
        run = Watched((await client.status()).run)
        metrics = DriverMetrics(server.registry)
        evaluator = Evaluator(
            config, client, requests, staleness_channel, trainer_channel, run, metrics
        )
        peer = staleness_pb2.Peer(role=staleness_pb2.ROLE_DRIVER, address=server.address)
        await race(
            TrainingLoop(client, requests, config.staleness, metrics).run(server.stopping),
            evaluator.serve_holds(),
            follow_run(staleness_stub(staleness_channel), run, peer),
        )
        ending = (await client.status()).run
        if ending.phase == staleness_pb2.RUN_PHASE_FAILED:
            raise RunError(ending.failure)


async def _first_worker(client: Client) -> None:
    while not (await client.workers() or is_over((await client.status()).run)):
        await asyncio.sleep(_FLEET_POLL_S)
