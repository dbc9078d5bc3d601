"""Puts a rollout worker together."""

from __future__ import annotations

import asyncio
import logging
from typing import NoReturn

import grpc
import torch

from rollmesh.client import Client
from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.policy.loading import compute_dtype, load_model, pick_device
from rollmesh.policy.policy import Policy
from rollmesh.rewards.builtin import BUILT_INS
from rollmesh.rewards.pool import RewardPool
from rollmesh.rpc.channels import open_channel, router_stub, staleness_stub, weights_stub
from rollmesh.rpc.retry import PATIENCE_S, call
from rollmesh.rpc.server import Server
from rollmesh.rpc.watch import follow_run
from rollmesh.tasks import Watched, race
from rollmesh.v1 import rollout_pb2, router_pb2, staleness_pb2
from rollmesh.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from rollmesh.weights.transports import GrpcTransport, SharedMemoryTransport, Transport
from rollmesh_rollout.follower import WeightFollower
from rollmesh_rollout.servicer import RolloutServicer
from rollmesh_rollout.torch_engine.engine import TorchEngine
from rollmesh_rollout.worker import Worker

log = logging.getLogger(__name__)

_REGISTER_INTERVAL_S = 1.0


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
    """From the config come the model, the worker's resources and the names of the rewards.

    How to sample and score comes from each request alone.
    """
    async with (
        RewardPool(config.base_dir, config.reward.max_concurrent) as rewards,
        open_channel(staleness) as staleness_channel,
        open_channel(router) as router_channel,
        open_channel(trainer) as trainer_channel,
    ):
        await rewards.check(config.rewards)
        tokenizer = Tokenizer(config.model.source)
        engine = _load_engine(config, tokenizer, index)

        ledger = staleness_stub(staleness_channel)
        status = await call(ledger.GetStatus, staleness_pb2.GetStatusRequest(run_id=run_id or ""))
        run, run_id = Watched(status.run), status.run.run_id
        holder = weights_stub(trainer_channel)
        transports: list[Transport] = [GrpcTransport(holder)]
        if config.rollout.weight_transport == "auto":
            transports.insert(0, SharedMemoryTransport())
        follower = WeightFollower(engine, run, holder, transports)

        async with Client(trainer=trainer, run_id=run_id, patience_s=PATIENCE_S) as submitter:
            worker = Worker(
                address=server.address,
                run_id=run_id,
                engine=engine,
                serving=follower.serving,
                tokenizer=tokenizer,
                rewards=rewards,
                listed_rewards=_listed_rewards(config),
                staleness=ledger,
                trainer=submitter,
            )
            add_RolloutServiceServicer_to_server(RolloutServicer(worker), server.grpc)
            async with server.serving(rollout_pb2.DESCRIPTOR):
                await race(
                    engine.run(),
                    follow_run(ledger, run),
                    follower.follow(),
                    _stay_registered(worker, router_channel),
                    server.stopping.wait(),
                )


def _load_engine(config: RunConfig, tokenizer: Tokenizer, index: int) -> TorchEngine:
    device = pick_device(config.rollout.gpus, index)
    dtype = compute_dtype(config.model.dtype, device)
    policy = Policy(load_model(config.model.source, dtype, device))
    log.info("sampling in %s on %s, with %d threads", dtype, device, torch.get_num_threads())
    return TorchEngine(policy, tokenizer, config.rollout.max_batch_samples)


def _listed_rewards(config: RunConfig) -> set[tuple[str, str]]:
    own = {reward.function for reward in config.rewards.values()} - BUILT_INS.keys()
    return {
        *((name, "per_sample") for name in BUILT_INS),
        *((name, mode) for name in own for mode in ("per_sample", "group")),
    }


async def _stay_registered(worker: Worker, channel: grpc.aio.Channel) -> NoReturn:
    """A late worker catches up before it gets traffic."""
    router = router_stub(channel)
    while True:
        weights = await worker.serving.until(lambda weights: weights.digest)
        request = router_pb2.RegisterRequest(
            run_id=worker.run_id, address=worker.address, version=weights.version
        )
        await call(router.Register, request)
        await asyncio.sleep(_REGISTER_INTERVAL_S)
