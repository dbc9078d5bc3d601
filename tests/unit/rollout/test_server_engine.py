"""What server engines share, on a toy server with a wire format of its own. And SGLang's events."""

import asyncio
import base64
import json
import sys
from contextlib import aclosing

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from rollmesh.config.engines import ENGINES, SERVER_KEYS, EngineSpec, ServerSpec
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import Internal, InvalidArgument, RunError, Unavailable
from rollmesh.generation.model_input import ModelInput
from rollmesh.generation.routed_experts import RoutingShape
from rollmesh.models.loading import empty_model
from rollmesh.v1 import WeightsId
from rollmesh_rollout.engines import load_engine
from rollmesh_rollout.engines.server.base import LaunchOptions, ServerEvent, ServerKind
from rollmesh_rollout.engines.server.engine import ServerEngine
from rollmesh_rollout.engines.server.model import ServedModel
from rollmesh_rollout.engines.server.sample_state import SampleState
from rollmesh_rollout.engines.sglang.api import decode_routed_experts
from rollmesh_rollout.engines.sglang.factory import _command
from rollmesh_rollout.engines.vllm import factory as vllm_factory
from tests.support.engines import Rig, running, sampling


class CountingServer:
    """It counts on from the last id, but after three tokens it waits until it is aborted.

    The third token comes only then, as if it had been held back for a longer event.
    """

    def __init__(self):
        self.digest, self.interrupted = "", asyncio.Event()

    async def count(self, request):
        body, reply = await request.json(), web.StreamResponse()
        await reply.prepare(request)
        interrupted, digest = self.interrupted, self.digest
        for step in range(1, min(body["count"], 3) + 1):
            event = {"id": body["ids"][-1] + step, "of": digest, "end": step == body["count"]}
            if step == 3 < body["count"]:
                event["end"] = await interrupted.wait()
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())
        return reply

    async def abort(self, request):
        self.interrupted.set()
        self.interrupted = asyncio.Event()
        return web.json_response({})

    async def load(self, request):
        self.digest = (await request.json())["digest"]
        return web.json_response({})

    async def acknowledge(self, request):
        return web.json_response({})


class CountingApi:
    def __init__(self, http):
        self._http = http

    async def generate(self, request):
        body = {"ids": request.input.token_ids, "count": request.max_new_tokens}
        async with aclosing(self._http.stream("count", body)) as events:
            async for event in events:
                yield ServerEvent([event["id"]], [-1.0], None, event["of"], event["end"])

    async def abort(self, request_id):
        await self._http.post("abort")

    async def pause(self):
        await self._http.post("ok")

    resume = release_cache = restore_cache = pause

    async def join(self, sender):
        pass

    async def update_weights(self, weights, sender):
        await self._http.post("load", digest=weights.digest)


@pytest.fixture
async def counting(job, tiny, monkeypatch):
    async def connect(http):
        return CountingApi(http)

    spec = EngineSpec("", SERVER_KEYS, server=ServerSpec("Counter", "counter", "--key", "--memory"))
    monkeypatch.setitem(ENGINES, "counter", spec)
    monkeypatch.setenv("ROLLMESH_ENGINE_KEY", "key")
    server, app = CountingServer(), web.Application()
    app.add_routes([web.post("/count", server.count), web.post("/load", server.load)])
    app.router.add_post("/abort", server.abort)
    app.router.add_route("*", "/ok", server.acknowledge)
    async with HttpServer(app) as http:
        config = job.load("rollout.engine=counter", f"rollout.engine_url={http.make_url('')}")
        tokenizer, model = Tokenizer(config.model.source), empty_model(config.model.source)
        engine = ServerEngine(ServerKind(None, "ok", connect), config, tokenizer, model, 0)
        async with running(Rig(engine, tokenizer)) as rig:
            await rig.load(tiny.reference("llama"), version=0)
            yield rig, server
            server.interrupted.set()


async def test_a_request_that_an_update_ends_keeps_its_unsent_tokens_and_goes_on(counting, tiny):
    (rig, _), seen = counting, []
    async for chunks in rig.stream([10], [0], sampling(max_new_tokens=5), False):
        seen += [(*chunk.token_ids, chunk.weights.version) for chunk in chunks]
        if len(seen) == 2:
            await rig.load(tiny.reference("llama", seed=1), version=1)
    assert seen == [(11, 0), (12, 0), (13, 0), (14, 1), (15, 1)]


async def test_a_server_whose_weights_changed_behind_our_back_is_given_up(counting, tiny):
    (rig, server), short = counting, sampling(max_new_tokens=2)
    server.digest = "another"
    with pytest.raises(Unavailable, match=r"Counter failed: .* changed its weights"):
        await rig.generate([10], short)
    await rig.engine.serving.until(lambda weights: not weights.digest)
    await rig.load(tiny.reference("llama"), version=0)
    assert (await rig.generate([10], short))[0].token_ids == [11, 12]


async def test_a_server_that_fails_asleep_is_replaced_only_after_waking(counting, tiny):
    rig, _ = counting
    await rig.engine.sleep()
    rig.engine._instance.value.fail("it died")
    await rig.engine.serving.until(lambda weights: not weights.digest)
    loading = asyncio.create_task(rig.load(tiny.reference("llama"), version=0))
    await rig.engine.sleep()
    assert not (await asyncio.wait([loading], timeout=0.3))[0]
    await rig.engine.wake()
    await loading
    assert (await rig.generate([10], sampling(max_new_tokens=2)))[0].token_ids == [11, 12]


async def test_sglang_is_sent_no_request_that_would_switch_its_batch_to_long_frequencies(
    job, tiny, monkeypatch
):
    monkeypatch.setenv("ROLLMESH_ENGINE_KEY", "key")
    # The engine never runs, so nothing connects to this address.
    attached = "rollout.engine=sglang", "rollout.engine_url=http://127.0.0.1:1"
    config = job.load(f"model.name={tiny.folder('longrope')}", *attached)
    engine = load_engine(config, Tokenizer(config.model.source), 0)
    with pytest.raises(InvalidArgument, match="longrope"):
        await anext(engine.generate(ModelInput([1] * 5), [0], sampling(max_new_tokens=12), False))


def test_a_colocated_sglang_gets_a_memory_saver_an_allocator_that_suits_it_and_a_cap(job):
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:64"}
    options = LaunchOptions("model", "bfloat16", False, 5000, 1, job.folder, allocator)
    config = job.load("rollout.engine=sglang", "rollout.colocate=true")
    arguments, environment = _command(config, None, None, options)
    assert {"--enable-memory-saver", "--max-total-tokens=5000"} <= set(arguments)
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"


def vllm_flags_on_a_gpu(job, cache_tokens, *keys):
    """The last value of each flag, which is the one that counts."""
    config = job.load("rollout.engine=vllm", *keys)
    model = ServedModel(config, Tokenizer(config.model.source))
    options = LaunchOptions("model", "bfloat16", False, cache_tokens, 1, job.folder, {})
    return dict(word.partition("=")[::2] for word in vllm_factory._command(model, options)[0])


def test_vllm_leaves_room_for_a_broadcast_unless_it_is_given_another_share(job):
    flag = "--gpu-memory-utilization"
    assert vllm_flags_on_a_gpu(job, None)[flag] == "0.9"
    assert vllm_flags_on_a_gpu(job, None, f"rollout.engine_args={flag}=0.5")[flag] == "0.5"


def test_a_capped_vllm_has_room_for_its_tokens_and_for_a_batchs_recurrent_states(job, tiny):
    def cache_bytes(tokens, samples):
        keys = f"model.name={tiny.folder('qwen3_next')}", f"rollout.max_batch_samples={samples}"
        return int(vllm_flags_on_a_gpu(job, tokens, *keys)["--kv-cache-memory-bytes"])

    model = tiny.reference("qwen3_next").config
    values = model.linear_num_value_heads * model.linear_value_head_dim * model.linear_key_head_dim
    state = 4 * values * model.layer_types.count("linear_attention")
    assert cache_bytes(1000, 164) - cache_bytes(1000, 64) == 100 * state > 0
    per_token = (cache_bytes(2000, 64) - cache_bytes(1000, 64)) / 1000
    # Its largest blocks have 128 tokens, and one is never used.
    assert cache_bytes(1000, 64) >= (1024 + 128) * per_token + 64 * state


def managed_engine(job, monkeypatch, kind):
    server = ServerSpec("Toy", "json", "--key", "--memory")
    monkeypatch.setitem(ENGINES, "toy", EngineSpec("", SERVER_KEYS, server=server))
    monkeypatch.setenv("ROLLMESH_ENGINE_PYTHON", sys.executable)
    config = job.load("rollout.engine=toy")
    source = config.model.source
    return ServerEngine(kind, config, Tokenizer(source), empty_model(source), 0)


async def test_a_stop_just_as_a_failed_server_is_gone_starts_no_other(job, monkeypatch):
    starts, communicate = [], asyncio.subprocess.Process.communicate

    def command(options):
        starts.append(options.port)
        assert len(starts) == 1, "another server is started"
        flags = "--bind=127.0.0.1", f"--directory={job.folder}"
        return ["-m", "http.server", str(options.port), *flags], {}

    async def connect(http):
        return CountingApi(http)

    async def stop_once_gone(process):
        await communicate(process)
        asyncio.get_running_loop().call_soon(task.cancel)
        await asyncio.sleep(0)

    (job.folder / "ok").write_text("{}")
    engine = managed_engine(job, monkeypatch, ServerKind(command, "ok", connect))
    monkeypatch.setattr(asyncio.subprocess.Process, "communicate", stop_once_gone)
    task = asyncio.create_task(engine.run())
    (await engine._current_instance()).fail("it died")
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_server_that_runs_out_of_gpu_memory_ends_the_run_with_advice(job, monkeypatch):
    program = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB.')"
    kind = ServerKind(lambda options: (["-c", program], {}), "ok", None)
    engine = managed_engine(job, monkeypatch, kind)
    monkeypatch.setattr(engine._process, "_gpus", (0,))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(RunError, match=r"allocate 2\.00 GiB.*set rollout\.cache_tokens"):
        await engine.run()


def test_sglangs_rows_of_dense_layers_and_of_later_tokens_are_dropped_and_bad_ones_refused():
    class NoEndToken:
        end_token_ids = frozenset()

    def encoded(ids):
        return base64.b64encode(np.array(ids, np.int32).tobytes()).decode()

    def take(rows):
        """For a sample of 8 tokens, the first 5 of which have their rows."""
        routing, two = RoutingShape((1,), 4, 2), sampling(max_new_tokens=2)
        sample = SampleState(0, 0, ModelInput([1] * 6), two, False, NoEndToken, routing, 5)
        list(sample.add_tokens(ServerEvent([2, 3], [-1.0] * 2, None, "", True), WeightsId()))
        (chunk,) = sample.add_experts(decode_routed_experts(rows, routing, all_layers=2))
        return sample.experts_from, chunk.experts.tolist()

    rows = encoded([[[0, 0], [1, 2]], [[0, 0], [3, 0]], [[0, 0], [2, 1]]])
    assert take(rows) == (7, [[[1, 2]], [[3, 0]]])
    # Not base64, no whole rows, too few, and a buffer that nothing wrote to.
    for rows in ("?", encoded([1]), encoded([0, 0, 1, 2]), encoded([0] * 8)):
        with pytest.raises(Internal, match="unusable"):
            take(rows)
