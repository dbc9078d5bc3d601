"""A signal, a hang or a refusal comes at an awkward moment."""

import asyncio
import itertools
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from rollmesh.errors import InputError, RunError, StuckThread
from rollmesh.runs.jsonl import read_jsonl
from rollmesh.runs.run_dir import RunDir
from rollmesh_cli.commands.audit import audit
from rollmesh_cli.launcher.run_dir import claim_folder
from rollmesh_staleness.storage.snapshot import snapshot
from rollmesh_trainer.backends.fsdp.backend import FsdpBackend
from rollmesh_trainer.checkpoint.saved_models import SavedModels
from rollmesh_trainer.distributed.worker_group import WorkerGroup
from rollmesh_trainer.watchdog import unless_stuck
from tests.support.jobs import wait_until
from tests.support.one_process import scripted_config, train

WITH_A_SLOW_STOP = """
from rollmesh.rpc.server import Server
from rollmesh_cli.main import main
from rollmesh_cli.runtime import service

async def wind_up(server):
    input("winding up\\n")

service.collect_as_usual = lambda **_: print("ready", flush=True)
Server.report_unhealthy = wind_up
main()
"""


@pytest.mark.parametrize("is_supervised", [True, False])
def test_a_second_signal_cuts_a_stop_short_unless_it_may_be_the_supervisors(is_supervised):
    ours, theirs = socket.socketpair()
    flags = ["--supervisor-fd", str(theirs.fileno())] if is_supervised else []
    command = [sys.executable, "-c", WITH_A_SLOW_STOP, "serve", "router", "--listen", "127.0.0.1:0"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    service = subprocess.Popen(command + flags, pass_fds=[theirs.fileno()], **options)
    with ours, theirs, service:
        try:
            for line in (b"ready\n", b"winding up\n"):
                assert service.stdout.readline() == line
                service.terminate()
            service.communicate(b"\n", timeout=30)
        finally:
            service.kill()
    assert service.returncode == (128 + signal.SIGTERM if is_supervised else -signal.SIGTERM)


async def test_a_trainer_stopped_before_the_final_model_has_not_finished(job, monkeypatch):
    def die_once_the_ledger_is_finished(models, path, best=None):
        if path == folder.final:
            wait_until(lambda: len(read_jsonl(folder.evals)) == 2)
            raise RunError("killed")

    config, folder = scripted_config(job, steps=1, checkpoint_every=5), RunDir(job.run_dir)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="killed"):
        patch.setattr(SavedModels, "write", die_once_the_ledger_is_finished)
        await train(config, folder.root)
    await train(config, folder.root, is_stopped=True)
    assert not folder.final.exists()
    await train(config, folder.root)
    assert folder.final.exists() and not audit(folder).findings


async def test_a_trainer_that_hangs_in_a_step_gives_up_and_loses_nothing(job, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    def hang(*_, **__):
        entered.set()
        released.wait()

    config = scripted_config(job, steps=1, checkpoint_every=5)
    hasty = config.trainer.model_copy(update={"timeout_s": 1.5})
    with monkeypatch.context() as patch, pytest.raises(StuckThread, match=r"timeout_s \(1\.5 s\)"):
        patch.setattr(FsdpBackend, "run", hang)
        patch.setattr(
            WorkerGroup, "shutdown", lambda *_, **__: pytest.fail("ranks would wait here")
        )
        try:
            await train(config.model_copy(update={"trainer": hasty}), job.run_dir)
        finally:
            released.set()
    assert entered.is_set() and audit(RunDir(job.run_dir)).slots["outstanding"] == 2
    await train(config, job.run_dir)
    result = audit(RunDir(job.run_dir))
    assert (result.steps, result.findings) == (1, [])


async def test_slow_work_that_makes_progress_may_take_any_time():
    work = asyncio.create_task(asyncio.sleep(0.2, "done"))
    assert await unless_stuck(work, itertools.count().__next__, limit_s=0.02) == "done"


def test_a_resume_that_is_refused_for_its_rows_leaves_the_ledger_as_it_was(job):
    def claim(rows, bound):
        config = job.load(f"staleness.max_staleness={bound}")
        claim_folder(folder, config, rows, resume=True)

    folder = RunDir(job.run_dir)
    claim("the rows", 1)
    with closing(sqlite3.connect(folder.ledger)) as db, db:
        db.execute("UPDATE run SET batches_claimed = 1, failure = 'the cause'")
    with pytest.raises(InputError, match=r"rows of data\.path have changed"):
        claim("other rows", 2)
    with snapshot(folder.ledger) as store:
        assert (store.run().max_staleness, store.run().failure) == (1, "the cause")
