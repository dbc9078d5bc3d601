"""Puts a rollout worker together."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

import torch

from rollmesh.client import Client
from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.loading import compute_dtype, load_model, pick_device
from rollmesh.rewards.allowlist import ListedRewards
from rollmesh.rewards.pool import RewardPool
from rollmesh.rpc.channels import Channel, staleness_stub, weights_stub
from rollmesh.rpc.registration import stay_registered
from rollmesh.rpc.retry import PATIENCE_S, call
from rollmesh.rpc.server import Server
from rollmesh.rpc.watch import follow_run
from rollmesh.telemetry.logs import fields
from rollmesh.utils.aio import Observable, race
from rollmesh.v1 import rollout_pb2, staleness_pb2, weights_pb2, weights_pb2_grpc
from rollmesh.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from rollmesh.v1.weights_pb2_grpc import add_WeightsServiceServicer_to_server
from rollmesh_rollout.engines.base import Engine
from rollmesh_rollout.engines.torch.engine import TorchEngine
from rollmesh_rollout.metrics import WorkerMetrics
from rollmesh_rollout.openai_api.episodes import running_episodes
from rollmesh_rollout.partition_watchdog import end_if_cut_off
from rollmesh_rollout.scoring import GroupScorer
from rollmesh_rollout.servicer import RolloutServicer
from rollmesh_rollout.weight_sync.staging import RelayServicer, StagingBuffer
from rollmesh_rollout.weight_sync.transports import (
    AlreadyStaged,
    GrpcTransport,
    SharedMemoryTransport,
    Transport,
)
from rollmesh_rollout.weight_sync.updater import WeightUpdater
from rollmesh_rollout.worker import Worker

log = logging.getLogger(__name__)

_CPU_BATCH_SAMPLES = 32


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
    """From the config come the model, the worker's resources and the names of rewards and agents.

    How to sample and score comes from each request alone.
    """
    async with (
        RewardPool(config.base_dir, config.reward.max_concurrent, server.registry) as rewards,
        running_episodes(config, server.registry) as episodes,
        server.connect(staleness, takes_bulk=False) as staleness_channel,
        server.connect(router, takes_bulk=False) as router_channel,
        server.connect(trainer) as trainer_channel,
    ):
        await rewards.check(config.rewards)
        listed = ListedRewards(
            config.rewards.values(), allows_none=config.algorithm.trains_unscored
        )
        tokenizer = Tokenizer(config.model.source)
        engine = _load_engine(config, tokenizer, index)

        ledger = staleness_stub(staleness_channel)
        status = await call(ledger.GetStatus, staleness_pb2.GetStatusRequest(run_id=run_id or ""))
        run, run_id = Observable(status.run), status.run.run_id
        holder = weights_stub(trainer_channel)
        stage, metrics = StagingBuffer(engine, config.weights), WorkerMetrics(server.registry)
        relays = config.weights.relay and config.weights.transport != "broadcast"
        follower = WeightUpdater(
            engine,
            run,
            holder,
            _transports(server, engine, stage, holder, run),
            metrics,
            relay_address=server.address if relays else "",
        )
        relay = RelayServicer(stage, run, server.registry)
        add_WeightsServiceServicer_to_server(relay, server.grpc)

        async with Client(
            trainer=trainer, run_id=run_id, patience_s=PATIENCE_S, credentials=server.credentials
        ) as submitter:
            worker = Worker(
                address=server.address,
                run_id=run_id,
                engine=engine,
                tokenizer=tokenizer,
                scorer=GroupScorer(rewards, listed, tokenizer, run),
                episodes=episodes,
                staleness=ledger,
                trainer=submitter,
                metrics=metrics,
                is_float32=_samples_in_float32(config, index),
            )
            servicer = RolloutServicer(worker)
            add_RolloutServiceServicer_to_server(servicer, server.grpc)
            peer = staleness_pb2.Peer(role=staleness_pb2.ROLE_ROLLOUT, address=server.address)

            async def serve_until_drained() -> None:
                await race(_stay_registered(worker, router_channel), server.stopping.wait())
                await _drain(server, servicer, config.rollout.drain_s)

            async with server.serving(
                rollout_pb2.DESCRIPTOR, weights_pb2.DESCRIPTOR, is_healthy=False
            ):
                await race(
                    _report_health(server, engine, partial(follow_run, ledger, run), peer),
                    engine.run(),
                    follower.follow(),
                    end_if_cut_off(staleness_channel, router_channel, trainer_channel),
                    serve_until_drained(),
                )


async def _drain(server: Server, servicer: RolloutServicer, patience_s: float) -> None:
    """The router starts whatever is unfinished again on another worker, at no cost to its slot."""
    log.info("draining", extra=fields(groups=servicer.in_flight.value))
    await server.report_unhealthy()
    try:
        await asyncio.wait_for(servicer.drain(), patience_s)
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
    stage: StagingBuffer,
    trainer: weights_pb2_grpc.WeightsServiceAsyncStub,
    run: Observable[staleness_pb2.RunState],
) -> list[Transport]:
    """In the order in which they are tried."""
    if stage.settings.transport == "broadcast":
        from rollmesh_rollout.engines.server import engine as sglang
        from rollmesh_rollout.engines.server.weight_senders import TrainerSender
        from rollmesh_rollout.engines.sglang.factory import BroadcastTransport

        assert isinstance(engine, sglang.SglangEngine)
        return [
            BroadcastTransport(engine, TrainerSender(trainer, run.value.run_id, server.address))
        ]
    nearby = [SharedMemoryTransport(stage)] if stage.settings.transport == "auto" else []
    network = GrpcTransport(stage, trainer, server.connect, lambda its: its == run.value.weights)
    return [AlreadyStaged(stage), *nearby, network]


def _load_engine(config: RunConfig, tokenizer: Tokenizer, index: int) -> Engine:
    if config.rollout.engine == "sglang":
        from rollmesh_rollout.engines.sglang.factory import make_engine

        return make_engine(config, tokenizer, index)
    device = pick_device(config.rollout.gpus, index)
    dtype = compute_dtype(config.model.dtype, device)
    policy = CausalLM(load_model(config.model.source, dtype, device))
    log.info("sampling in %s on %s, with %d threads", dtype, device, torch.get_num_threads())
    sharing = math.ceil(config.rollout.workers / len(config.rollout.gpus or [device]))
    max_samples = config.rollout.max_batch_samples
    if device.type == "cpu":
        # A wider batch is hardly faster there, and would hold up the step that is due first.
        step_samples = config.run.groups_per_step * config.sampling.group_size
        max_samples = min(max_samples, max(step_samples, _CPU_BATCH_SAMPLES))
    return TorchEngine(
        policy,
        tokenizer,
        max_samples,
        engines_on_device=sharing,
        timeout_s=config.rollout.engine_timeout_s,
    )


def _samples_in_float32(config: RunConfig, index: int) -> bool:
    if config.rollout.engine != "torch":
        return False
    device = pick_device(config.rollout.gpus, index)
    return compute_dtype(config.model.dtype, device) == torch.float32


async def _stay_registered(worker: Worker, channel: Channel) -> NoReturn:
    """A late worker catches up before it gets traffic."""

    async def version() -> int:
        return (await worker.engine.serving.until(lambda weights: weights.digest)).version

    await stay_registered(channel, worker.run_id, worker.address, version)
