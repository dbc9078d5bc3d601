"""A remote teacher, and the KL across a resume, through the real commands."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, RunError
from rollmesh_trainer.algorithms.remote_teacher import RemoteTeacher
from tests.support.jobs import settings, wait_until
from tests.support.models import VOCABULARY, make_tokenizer


@pytest.fixture
def teacher(tiny):
    """Plain transformers behind the part of SGLang's API that a teacher needs."""
    model, tokenizer = tiny.reference("llama", seed=1), make_tokenizer()
    # A taste for low ids is something that a student can learn from a few hundred tokens.
    taste = 6.0 * (torch.arange(VOCABULARY) < VOCABULARY // 2)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ids, start = request["input_ids"], request["logprob_start_len"]
            with torch.no_grad():
                logprobs = (model(torch.tensor([ids])).logits[0] + taste).log_softmax(-1)
            entries = [
                [
                    logprobs[place - 1, ids[place]].item() if place > start else None,
                    ids[place],
                    tokenizer.decode([ids[place] + server.id_shift]),
                ]
                for place in range(start, len(ids))
            ]
            server.requests += 1
            self.send_response(503 if server.requests in server.busy_at else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"meta_info": {"input_token_logprobs": entries}}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.id_shift, server.requests, server.busy_at = 0, 0, ()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_remote_teacher_alone_teaches_and_the_kl_survives_a_restart(job, teacher):
    # It is busy once, and then from step 5 or so on, so the run cannot end before the kill.
    teacher.busy_at = (9, *range(48, 10_000))
    flags = settings(
        "run.steps=16",
        "optimizer.lr=0.02",
        "sampling={max_new_tokens=8, group_size=4}",
        "reward.function=none",
        f"teacher.url={teacher.url}",
        "algorithm.kl_loss_coef=0.01",
        "trainer.checkpoint_every=2",
    )
    process = job.start("train", "--unset", "eval", *flags)
    wait_until(lambda: len(job.metrics()) >= 3)
    trainer = job.services()["trainer"]["pid"]
    next(each for each in job.processes() if each.pid == trainer).kill()
    teacher.busy_at = ()
    assert "trainer was killed" in job.finish(process)

    kl, teacher_kl = ([line[key] for line in job.metrics()] for key in ("kl", "teacher_kl"))
    assert kl[0] == 0 and min(kl[1:]) > 1e-3 and len(kl) == 16
    assert sum(teacher_kl[-4:]) < 0.8 * sum(teacher_kl[:4]), teacher_kl

    assert {line["reward"] for line in job.samples()} == {None}


async def test_a_remote_teacher_with_another_tokenizer_or_none_at_all_stops_the_run(
    teacher, tiny, monkeypatch
):
    monkeypatch.setattr("rollmesh_trainer.algorithms.remote_teacher.RETRY_DEADLINE_S", 0)
    student = Tokenizer(str(tiny.folder("llama")))
    async with RemoteTeacher(f"{teacher.url}/generate") as remote:
        await remote.wait_until_ready(student)
        teacher.id_shift = 1
        with pytest.raises(InputError, match=r"another tokenizer.*the id 0 is .* and '!' here"):
            await remote.wait_until_ready(student)
        teacher.busy_at = range(1000)
        with pytest.raises(RunError, match="answered 503"):
            await remote.wait_until_ready(student)
        with pytest.raises(RunError, match="answered 503"):
            async with asyncio.timeout(10):
                await remote.stop_the_run_if_lost()
