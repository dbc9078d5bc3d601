"""Puts the trainer together."""

import asyncio
import logging
from typing import NoReturn

import torch

from rollmesh.config.resolve import RunConfig
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.files import exclusive_lock
from rollmesh.policy.loading import compute_dtype, load_model, pick_device
from rollmesh.policy.policy import Policy
from rollmesh.rpc.server import Server
from rollmesh.runs.folder import RunFolder
from rollmesh.runs.record import RunRecord, previous_record, write_record
from rollmesh.tasks import race
from rollmesh.v1 import trainer_pb2, weights_pb2
from rollmesh.v1.trainer_pb2_grpc import add_TrainerServiceServicer_to_server
from rollmesh.v1.weights_pb2_grpc import add_WeightsServiceServicer_to_server
from rollmesh_trainer.intake import Intake
from rollmesh_trainer.journal import Journal
from rollmesh_trainer.ledger_link import LedgerLink
from rollmesh_trainer.loop import TrainingLoop
from rollmesh_trainer.metrics import TrainerMetrics
from rollmesh_trainer.reporter import Reporter
from rollmesh_trainer.shelf import WeightsServicer
from rollmesh_trainer.torch_backend import TorchBackend
from rollmesh_trainer.trackers import open_trackers

log = logging.getLogger(__name__)


async def serve(
    server: Server, config: RunConfig, folder: RunFolder, *, staleness: str, run_id: str | None
) -> None:
    with exclusive_lock(folder.trainer_lock, f"another trainer is using {folder.root}"):
        previous = previous_record(folder, config)
        if previous and run_id not in (None, previous.run_id):
            raise InputError(f"{folder.root} belongs to the run {previous.run_id}, not to {run_id}")
        tokenizer = Tokenizer(config.model.source)
        backend = _load_backend(config)

        async with server.connect(staleness) as channel:
            ledger = await LedgerLink.take_over(channel, previous.run_id if previous else run_id)
            data_digest = previous.data_digest if previous else None
            record = RunRecord(run_id=ledger.run_id, config=config, data_digest=data_digest)
            write_record(folder.record, record)
            version = ledger.run.value.weights.version

            with open_trackers(config, folder, ledger.run_id, version) as trackers:
                journal = Journal(folder.journal)
                intake = Intake(config, tokenizer, ledger, journal, folder)
                reporter = Reporter(folder, ledger, TrainerMetrics(server.registry), trackers)
                loop = TrainingLoop(
                    config, backend, tokenizer, ledger, journal, folder, reporter, server.stopping
                )
                add_TrainerServiceServicer_to_server(intake, server.grpc)
                add_WeightsServiceServicer_to_server(
                    WeightsServicer(loop.shelf, ledger.run_id), server.grpc
                )
                async with server.serving(trainer_pb2.DESCRIPTOR, weights_pb2.DESCRIPTOR):
                    await race(loop.run(), ledger.follow(server.address), _raise(intake.disk_error))


def _load_backend(config: RunConfig) -> TorchBackend:
    device = pick_device(config.trainer.gpus)
    dtype = compute_dtype(config.model.dtype, device)
    policy = Policy(load_model(config.model.source, torch.float32, device))
    log.info("training in %s on %s, with %d threads", dtype, device, torch.get_num_threads())
    return TorchBackend(policy, config.optimizer, dtype, config.trainer.micro_batch_tokens)


async def _raise(error: asyncio.Future[OSError]) -> NoReturn:
    raise await error
