"""Wires up a rollout worker: engine, weight updates, rewards, agents and gRPC."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn, cast

from rollmesh.client import Client
from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.rewards.allowlist import RewardAllowlist
from rollmesh.rewards.pool import RewardPool
from rollmesh.rpc.channels import Channel, staleness_stub, weights_stub
from rollmesh.rpc.registration import stay_registered
from rollmesh.rpc.retry import RETRY_DEADLINE_S, call
from rollmesh.rpc.server import Server
from rollmesh.rpc.watch import watch_run
from rollmesh.telemetry.logs import fields
from rollmesh.turns import Turns
from rollmesh.utils.aio import Observable, race
from rollmesh.v1 import rollout_pb2, staleness_pb2, weights_pb2, weights_pb2_grpc
from rollmesh.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from rollmesh.v1.weights_pb2_grpc import add_WeightsServiceServicer_to_server
from rollmesh_rollout.code_check import own_code, require_runs_code
from rollmesh_rollout.colocation import await_turn, take_turns
from rollmesh_rollout.engines import load_engine
from rollmesh_rollout.engines.base import Engine
from rollmesh_rollout.engines.server.weight_senders import BroadcastReceiver
from rollmesh_rollout.metrics import WorkerMetrics
from rollmesh_rollout.openai_api.episodes import running_episodes
from rollmesh_rollout.partition_watchdog import end_if_cut_off
from rollmesh_rollout.scoring import GroupScorer
from rollmesh_rollout.servicer import RolloutServicer
from rollmesh_rollout.weight_sync.staging import RelayServicer, StagingBuffer
from rollmesh_rollout.weight_sync.transports import (
    AlreadyStaged,
    BroadcastTransport,
    GrpcTransport,
    SharedMemoryTransport,
    Transport,
)
from rollmesh_rollout.weight_sync.updater import WeightUpdater
from rollmesh_rollout.worker import Worker

log = logging.getLogger(__name__)


async def serve(
    server: Server,
    config: RunConfig,
    *,
    staleness: str,
    router: str,
    trainer: str,
    run_id: str | None,
    index: int,
) -> None:
    """Run a rollout worker until it has drained.

    From the config come the model, the worker's resources and the names of rewards and agents.
    How to sample and score comes from each request alone.
    """
    code = own_code(config)
    async with (
        RewardPool(config.base_dir, config.reward.max_concurrent, server.registry) as rewards,
        running_episodes(config, server.registry) as episodes,
        server.connect(staleness, large_messages=False) as staleness_channel,
        server.connect(router, large_messages=False) as router_channel,
        server.connect(trainer) as trainer_channel,
    ):
        await rewards.check(config.rewards)
        allowlist = RewardAllowlist(
            config.rewards.values(), allows_none=config.algorithm.trains_unscored
        )
        tokenizer = Tokenizer.of(config.model)
        ledger = staleness_stub(staleness_channel)
        get_status = partial(
            call, ledger.GetStatus, staleness_pb2.GetStatusRequest(run_id=run_id or "")
        )
        turns = None
        if config.rollout.colocate:
            turns = Turns((await get_status()).run.run_id, "engines", config.weights.scratch_path)
            await await_turn(turns)
        # Before the engine, whose cache takes the memory that is left.
        await rewards.load_models(config.rewards, partial(_device, config, index))
        engine = load_engine(config, tokenizer, index)

        run = Observable((await get_status()).run)
        run_id = run.value.run_id
        trainer_weights = weights_stub(trainer_channel)
        staging, metrics = StagingBuffer(engine, config.weights), WorkerMetrics(server.registry)
        broadcast = None
        if config.may_broadcast:
            receiver = cast(BroadcastReceiver, engine)
            broadcast = BroadcastTransport(receiver, trainer_weights, server.address)
        updater = WeightUpdater(
            engine,
            run,
            trainer_weights,
            _transports(server, engine, staging, trainer_weights, run),
            metrics,
            relay_address=server.address if config.weights.relay else "",
            broadcast=broadcast,
        )
        relay = RelayServicer(staging, run, server.registry)
        add_WeightsServiceServicer_to_server(relay, server.grpc)

        async with Client(
            trainer=trainer,
            run_id=run_id,
            patience_s=RETRY_DEADLINE_S,
            credentials=server.credentials,
        ) as submitter:
            worker = Worker(
                address=server.address,
                run_id=run_id,
                engine=engine,
                tokenizer=tokenizer,
                scorer=GroupScorer(rewards, allowlist, tokenizer, run),
                episodes=episodes,
                staleness=ledger,
                trainer=submitter,
                metrics=metrics,
            )
            servicer = RolloutServicer(worker)
            add_RolloutServiceServicer_to_server(servicer, server.grpc)
            peer = staleness_pb2.Peer(role=staleness_pb2.ROLE_ROLLOUT, address=server.address)

            async def join() -> NoReturn:
                await require_runs_code(code, trainer_weights, run_id)
                await _stay_registered(worker, router_channel)

            async def serve_until_drained() -> None:
                await race(join(), server.stopping.wait())
                await _drain(server, servicer, config.rollout.drain_s)

            async with server.serving(
                rollout_pb2.DESCRIPTOR, weights_pb2.DESCRIPTOR, is_healthy=False
            ):
                await race(
                    _report_health(server, engine, partial(watch_run, ledger, run), peer),
                    engine.run(),
                    updater.run(),
                    end_if_cut_off(staleness_channel, router_channel, trainer_channel),
                    serve_until_drained(),
                    *([take_turns(turns, engine, run)] if turns else []),
                )


def _device(config: RunConfig, index: int) -> object:
    """The worker's first device. Only a reward model needs it, and with it torch."""
    from rollmesh.models.loading import pick_device

    return pick_device(config.rollout.gpus, index * config.rollout.tensor_parallel)


async def _drain(server: Server, servicer: RolloutServicer, timeout_s: float) -> None:
    """Finish the groups in flight. The router restarts what is left elsewhere, at no cost."""
    log.info("draining", extra=fields(groups=servicer.in_flight.value))
    await server.report_unhealthy()
    try:
        async with asyncio.timeout(timeout_s):
            await servicer.drain()
    except TimeoutError:
        log.warning("rollout.drain_s is over, and %d groups move on", servicer.in_flight.value)


async def _report_health(
    server: Server,
    engine: Engine,
    follow_run_as: Callable[[staleness_pb2.Peer], Awaitable[NoReturn]],
    peer: staleness_pb2.Peer,
) -> NoReturn:
    """A worker whose engine is starting or has failed is out of the fleet meanwhile.

    It follows the run over one stream throughout, but only a ready worker is listed in the status.
    """
    unlisted = staleness_pb2.Peer()
    while True:
        await race(engine.serving.until(lambda weights: weights.digest), follow_run_as(unlisted))
        await server.report_health(is_serving=True)
        await race(engine.serving.until(lambda weights: not weights.digest), follow_run_as(peer))
        await server.report_health(is_serving=False)


def _transports(
    server: Server,
    engine: Engine,
    staging: StagingBuffer,
    trainer: weights_pb2_grpc.WeightsServiceAsyncStub,
    run: Observable[staleness_pb2.RunState],
) -> list[Transport]:
    """The transports through the host, in the order in which they are tried."""
    nearby = [SharedMemoryTransport(staging)] if staging.settings.transport != "grpc" else []
    network = GrpcTransport(staging, trainer, server.connect, lambda its: its == run.value.weights)
    return [AlreadyStaged(staging), *nearby, network]


async def _stay_registered(worker: Worker, channel: Channel) -> NoReturn:
    """Register with the router, but only while serving: a late worker catches up first."""

    async def version() -> int:
        return (await worker.engine.serving.until(lambda weights: weights.digest)).version

    await stay_registered(channel, worker.run_id, worker.address, version)
