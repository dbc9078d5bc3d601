"""Gives a service that is started from a TOML file the commit of the model that its run uses.

`train` and `up` need none of this: their services read the commit in run.json.
"""

import os
from collections.abc import Mapping

import grpc

from rollmesh.config.resolve import RunConfig
from rollmesh.models.hub import pin_models
from rollmesh.rpc.channels import staleness_stub, weights_stub
from rollmesh.rpc.retry import CALL_TIMEOUT_S, is_transient, with_retries
from rollmesh.rpc.server import Server
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.run_metadata import read_record
from rollmesh.v1 import staleness_pb2, weights_pb2


def with_recorded_commit(config: RunConfig, folder: RunDir) -> RunConfig:
    """For each of the trainer's ranks."""
    return pin_models(config, read_record(folder.record).config if folder.record.exists() else None)


async def with_trainers_commit(
    config: RunConfig, server: Server, peers: Mapping[str, str]
) -> RunConfig:
    """For a worker or the driver. In a run that is only just starting, the hub decides."""
    if os.path.isabs(config.model.source):
        return config
    async with server.connect(peers["staleness"]) as ledger, server.connect(peers["trainer"]) as to:

        async def ask() -> str:
            status = await staleness_stub(ledger).GetStatus(
                staleness_pb2.GetStatusRequest(), timeout=CALL_TIMEOUT_S
            )
            run = status.run
            if not run.HasField("weights") or run.phase != staleness_pb2.RUN_PHASE_RUNNING:
                return ""
            request = weights_pb2.GetManifestRequest(run_id=run.run_id, weights=run.weights)
            described = await weights_stub(to).GetManifest(request, timeout=CALL_TIMEOUT_S)
            return described.model_source

        source = await with_retries(ask, retry_if=_may_pass)
    if source.partition("@")[0] != config.model.source.partition("@")[0]:
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"source": source})})


def _may_pass(error: grpc.aio.AioRpcError) -> bool:
    """A trainer that replays its journal does not hold the published weights yet."""
    return is_transient(error) or error.code() == grpc.StatusCode.NOT_FOUND
