"""`rollmesh train` and `rollmesh up`: check the job, claim its folder, and run the mesh."""

import asyncio
import shlex
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import grpc

from rollmesh.client import Client
from rollmesh.config.resolve import RunConfig
from rollmesh.config.sections.rollout import check_gpu_sharing
from rollmesh.errors import InputError, RunError
from rollmesh.models.hub import pin_models
from rollmesh.rpc.credentials import (
    BEARER_TOKEN_VARIABLE,
    Credentials,
    require_acceptable_certificate,
)
from rollmesh.rpc.retry import is_transient
from rollmesh.runs import bearer_token
from rollmesh.runs.code_snapshot import KEPT_CODE_VARIABLE
from rollmesh.runs.dir_handle import by_name, held
from rollmesh.runs.inputs import Inputs, kept_code
from rollmesh.runs.jsonl import read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh.runs.run_metadata import RunMetadata, read_record
from rollmesh.runs.samples import numbered_files
from rollmesh.utils.aio import race
from rollmesh.utils.atomic_io import exclusive_lock
from rollmesh.utils.redaction import secrets_in
from rollmesh_cli.commands.check.job import check_job, describe_rows
from rollmesh_cli.launcher.child import Heritage
from rollmesh_cli.launcher.job_control import Clock, pausable
from rollmesh_cli.launcher.run_dir import claim_folder
from rollmesh_cli.launcher.supervisor import Supervisor
from rollmesh_cli.runtime.setup import has_gpus, require_backend, require_torch
from rollmesh_cli.ui.outcome import outcome_lines
from rollmesh_cli.ui.progress import LiveProgress
from rollmesh_cli.ui.terminal import duration
from rollmesh_driver.prompt_sampler import slots_digest
from rollmesh_driver.service import require_reward
from rollmesh_rollout.engines.server.interpreter import require_engine
from rollmesh_trainer.checkpoint.recovery import steps_lost
from rollmesh_trainer.distributed.rank_info import require_one_node

_POLL_S = 0.25
# Under `up`, the time that a user's client has to hear that the run is over.
_LINGER_S = 5.0


def launch(
    config: RunConfig,
    run_dir: Path,
    *,
    resume: bool,
    with_driver: bool,
    accept_changes: bool = False,
) -> int:
    """Returns the exit status."""
    started = time.monotonic()
    require_torch()
    require_backend(config)
    require_one_node(config.trainer)
    check_gpu_sharing(
        config.rollout,
        config.weights,
        config.trainer.gpus,
        config.trainer.ranks,
        has_gpus=has_gpus(),
    )
    require_engine(config)
    if with_driver:
        require_reward(config)
    configured = Credentials.load(config)
    if configured.tls_ca:
        require_acceptable_certificate(configured, "127.0.0.1")
    with ExitStack() as stack:
        clock = stack.enter_context(pausable())
        is_resumed = resume and RunDir(run_dir).record.exists()
        before = read_record(RunDir(run_dir).record).config if is_resumed else None
        config = pin_models(config, before)
        data = asyncio.run(check_job(config, with_driver=with_driver))
        evaluations = data.evaluations if data else {}
        inputs = Inputs.of(config, {name: rows.digest() for name, rows in evaluations.items()})
        folder = stack.enter_context(held(run_dir))
        taken = f"another rollmesh is running in {run_dir}"
        stack.enter_context(exclusive_lock(folder.launcher_lock, taken))
        if not folder.record.exists() and bearer_token.is_in_the_way(folder, configured):
            raise InputError(f"{folder.token} is in the way of a new run; choose another --run-dir")
        changes = inputs.changes(folder) if accept_changes else ""
        digest = slots_digest(data, config.run.seed) if data else None
        record, version = claim_folder(
            folder, config, digest, resume=resume, inputs=inputs, accept_changes=accept_changes
        )
        with LiveProgress(config, folder, version) as progress:
            rows = f" on {describe_rows(data.training)}" if data else ""
            resumed = f", from step {version}" if version else ""
            training = f"Training {config.model.name}{rows}, in {run_dir}{resumed}"
            progress.tell(training if config.run.steps else f"Evaluating {config.model.name}")
            if before and _keys(before) != _keys(config):
                # In case it is a setting that only has the name of a key.
                progress.tell("A key in [reward] has changed, and the run goes on with the new one")
            if changes:
                progress.tell(
                    f"warning: {changes} changed, and the run goes on from step {version}"
                )
            if warning := steps_lost(max(numbered_files(folder.samples), default=0), version):
                progress.tell(f"warning: {warning}")
            for name, dataset in evaluations.items():
                if dataset.overlong_count:
                    progress.tell(f"warning: the evaluation {name} has {describe_rows(dataset)}")
            try:
                mesh = _Mesh(record, folder, progress, configured, clock, with_driver=with_driver)
                status = asyncio.run(mesh.run())
            except OSError as error:
                raise RunError(f"the launcher cannot go on: {error}") from error
            except RunError:
                _tell_outcome(config, by_name(folder, run_dir), progress)
                raise
            folder = by_name(folder, run_dir)
            _tell_outcome(config, folder, progress)
    if not config.run.steps:
        return status
    if status:
        steps = len(read_jsonl(folder.metrics))
        print(f"Stopped after step {steps}. The same command with --resume continues.")
    else:
        print(f"Done in {duration(time.monotonic() - started)}. The model is in {folder.final}")
    return status


def _keys(config: RunConfig) -> set[str]:
    return secrets_in(config.reward.model_dump(), shortest=1)


def _tell_outcome(config: RunConfig, folder: RunDir, progress: LiveProgress) -> None:
    for line in outcome_lines(config, folder) if config.run.steps else ():
        progress.tell(line)


class _Mesh:
    def __init__(
        self,
        record: RunMetadata,
        folder: RunDir,
        progress: LiveProgress,
        configured: Credentials,
        clock: Clock,
        *,
        with_driver: bool,
    ) -> None:
        self._record = record
        self._progress = progress
        self._credentials = bearer_token.secure(folder, configured)
        self._token_file = folder.token if bearer_token.needs_token(configured) else None
        self._with_driver = with_driver
        variables = {
            BEARER_TOKEN_VARIABLE: self._credentials.bearer_token or "",
            KEPT_CODE_VARIABLE: str(kept_code(folder) or ""),
        }
        heritage = Heritage(variables, clock.descriptor)
        self._supervisor = Supervisor(
            record, folder, progress.tell, with_driver=with_driver, heritage=heritage
        )
        self._signal = 0
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()
        self._is_finished = False

    async def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # `nohup` ignores SIGHUP for us, and means it.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        try:
            await race(self._run_to_the_end(), self._stop.wait(), self._supervisor.kill_frozen())
        finally:
            await self._supervisor.stop(self._hurry)
        return 0 if self._is_finished else 128 + self._signal

    def _on_signal(self, number: int) -> None:
        if self._stop.is_set():
            self._hurry.set()
            return
        self._signal = number
        self._stop.set()
        self._progress.tell("Stopping after a checkpoint. A second signal stops at once.")

    async def _run_to_the_end(self) -> None:
        await self._supervisor.start()
        peers = {name: self._supervisor.address(name) for name in ("router", "staleness")}
        async with Client(
            **peers, run_id=self._record.run_id, patience_s=0, credentials=self._credentials
        ) as client:
            await race(
                self._supervisor.keep_running(), self._follow(client), self._announce(client)
            )
        self._is_finished = True
        self._progress.show_lines(self._record.config.run.steps)
        if not self._with_driver:
            await asyncio.sleep(_LINGER_S)

    async def _announce(self, client: Client) -> None:
        await self._supervisor.announce_when_ready(client)
        names = ["router"] if self._with_driver else ["router", "staleness", "trainer"]
        addresses = ", ".join(f"{name} {self._supervisor.address(name)}" for name in names)
        self._progress.tell(f"The mesh is up: {addresses}")
        if self._token_file and not self._with_driver:
            # The file and not the token, since this output often goes to a log.
            path = shlex.quote(str(self._token_file.resolve()))
            self._progress.tell("For a client that does not read the run's folder:")
            self._progress.tell(f"  export {BEARER_TOKEN_VARIABLE}=$(cat {path})")
        await asyncio.Event().wait()

    async def _follow(self, client: Client) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                status = await client.status()
            except grpc.aio.AioRpcError as error:
                if not is_transient(error):
                    raise
                # The supervisor is restarting that service, and says so.
                continue
            if status.run.weights.version > self._progress.version:
                self._supervisor.note_progress()
            self._progress.update(status, is_ready=self._supervisor.is_ready)
