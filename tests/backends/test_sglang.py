"""What is particular to SGLang: its process, its failures, and its experts."""

import asyncio
import copy
import os
import signal
from contextlib import aclosing

import psutil
import pytest

from rollmesh.config.sections.algorithm import TEACHER_KEY_VARIABLE
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, Internal, InvalidArgument, Unavailable
from rollmesh.v1 import Group
from rollmesh_rollout.engines.server.process import OwnServer
from rollmesh_rollout.engines.sglang.factory import make_engine
from rollmesh_trainer.algorithms.remote_teacher import RemoteTeacher
from tests.support.engines import Rig, greedy_reference, running, running_sglang, sampling
from tests.support.jobs import refusing_proxy
from tests.support.models import END, VOCABULARY, reference_logits
from tests.support.routing import assert_records_experts, own_routing, rows_of, same_experts
from tests.support.tools import sglang_settings

INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
PROMPT = [5, 17, 99, 3, 41]
ENDLESS = sampling(group_size=4, max_new_tokens=500, logit_bias={END: -100.0})


def server_processes():
    family = psutil.Process().children(recursive=True)
    alive = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
    return [process for process in alive if "sglang" in " ".join(process.cmdline())]


def scheduler():
    (process,) = [p for p in server_processes() if "scheduler" in " ".join(p.cmdline())]
    return process


def api_of(rig):
    return rig.engine._life.value.api


async def assert_serves(rig, model):
    (sample,) = await rig.generate(PROMPT, sampling(temperature=0))
    assert sample.token_ids == greedy_reference(model, PROMPT, 12)


def key_of(api):
    return api._http.headers["Authorization"].removeprefix("Bearer ")


async def assert_can_be_a_teacher(rig, model, monkeypatch):
    api = api_of(rig)
    group = Group(
        prompt_token_ids=PROMPT, samples=[{"token_ids": [9, 280, END]}, {"token_ids": [4]}]
    )
    async with RemoteTeacher(api.url) as teacher:
        with pytest.raises(Internal, match="wants a key"):
            await teacher.score(group)
    monkeypatch.setenv(TEACHER_KEY_VARIABLE, key_of(api))
    async with RemoteTeacher(api.url) as teacher:
        with pytest.raises(InputError, match="has no tokenizer"):
            await teacher.meet(rig.tokenizer)
        await teacher.score(group)
    for sample in group.samples:
        ids = list(sample.token_ids)
        expected = reference_logits(model, PROMPT, ids).log_softmax(-1)[range(len(ids)), ids]
        assert list(sample.teacher_logprobs) == pytest.approx(expected.tolist(), abs=1e-4)


def give_the_next_server_a_tokenizer(monkeypatch):
    flags = OwnServer._flags

    def once(server, port):
        monkeypatch.setattr(OwnServer, "_flags", flags)
        return [flag for flag in flags(server, port) if flag != "--skip-tokenizer-init"]

    monkeypatch.setattr(OwnServer, "_flags", once)


async def assert_a_teachers_tokenizer_is_compared(rig, monkeypatch):
    monkeypatch.setenv(TEACHER_KEY_VARIABLE, key_of(api_of(rig)))
    shifted = copy.copy(rig.tokenizer)
    shifted.decode = lambda ids: rig.tokenizer.decode([token + 1 for token in ids])
    async with RemoteTeacher(api_of(rig).url) as teacher:
        await teacher.meet(rig.tokenizer)
        with pytest.raises(InputError, match=r"another tokenizer.*the id 0 is '!' there"):
            await teacher.meet(shifted)


async def assert_asks_again_for_lost_experts(rig, model, monkeypatch):
    """SGLang sends none for a request that ends while it has no cache."""
    generate, losses = api_of(rig).generate, [True]

    async def losing(request):
        async for event in generate(request):
            if event["meta_info"].get("routed_experts") and losses and losses.pop():
                del event["meta_info"]["routed_experts"]
            yield event

    await rig.load(model, version=0)
    with monkeypatch.context() as patch:
        patch.setattr(api_of(rig), "generate", losing)
        (sample,) = await rig.generate(PROMPT, sampling(), experts_from=0)
        assert not losses
        assert same_experts(rows_of(sample), own_routing(model, PROMPT + sample.token_ids[:-1]))
        losses += [True] * 10
        with pytest.raises(Internal, match="without its routed experts"):
            await rig.generate(PROMPT, sampling(), experts_from=0)


@pytest.fixture
def first_variable_is_one_that_sglang_rewrites(monkeypatch, tmp_path):
    """That must not cost the scheduler its name."""
    others = {name: value for name, value in os.environ.items() if name != INDUCTOR_CACHE}
    monkeypatch.setenv(INDUCTOR_CACHE, str(tmp_path))
    for name, value in others.items():
        monkeypatch.delenv(name)
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("first_variable_is_one_that_sglang_rewrites")
async def test_a_server_that_hangs_or_dies_in_an_update_is_replaced_and_serves_no_mixture(
    job, tiny, monkeypatch
):
    old, new = (tiny.reference("llama", seed) for seed in (0, 1))
    async with running_sglang(job, "rollout.engine_timeout_s=8", "weights.bucket_mb=0.03") as rig:
        await rig.load(old, version=0)
        first = server_processes()
        listeners = [c for p in first for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listeners} == {"127.0.0.1"}

        # What would kill it is refused, and what it refuses itself is the caller's mistake.
        with pytest.raises(InvalidArgument, match="outside the model's vocabulary"):
            await rig.generate([VOCABULARY], sampling())
        with pytest.raises(InvalidArgument, match="presence_penalty"):
            await rig.generate(PROMPT, sampling(presence_penalty=50.0))

        await assert_can_be_a_teacher(rig, old, monkeypatch)

        # A cancelled request stops being computed.
        async with aclosing(rig.engine.generate(PROMPT, range(4), ENDLESS, False)) as stream:
            while not any(chunk.sample for chunk in await anext(stream)):
                pass
        await asyncio.sleep(0.5)
        # SGLang refuses this while any request runs.
        async with api_of(rig)._http.post(f"{api_of(rig).url}/flush_cache") as reply:
            assert reply.status == 200

        # Its port still answers.
        give_the_next_server_a_tokenizer(monkeypatch)
        scheduler().send_signal(signal.SIGSTOP)
        with pytest.raises(Unavailable, match="engine_timeout_s"):
            await rig.generate(PROMPT, ENDLESS)
        await rig.engine.serving.until(lambda weights: not weights.digest)
        await rig.load(old, version=0)
        await assert_serves(rig, old)
        assert not set(first) & set(server_processes())
        await assert_a_teachers_tokenizer_is_compared(rig, monkeypatch)

        # It dies after some tensors of the new version are in.
        api, rounds = api_of(rig), []
        post = api.post

        async def die_in_the_second_round(path, **body):
            rounds.append(path)
            if rounds.count("update_weights_from_distributed") == 2:
                scheduler().kill()
            await post(path, **body)

        api.post = die_in_the_second_round
        poison = asyncio.create_task(rig.generate(PROMPT, ENDLESS))
        with pytest.raises(Unavailable, match="during the update"):
            await rig.load(new, version=1)
        assert not rig.engine.digest
        with pytest.raises(Internal, match="again under this request"):
            await poison
        await rig.load(new, version=1)
        await assert_serves(rig, new)
    assert not server_processes()


@pytest.fixture
def behind_a_proxy(monkeypatch):
    """Traffic to the engine must ignore it."""
    with refusing_proxy() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield


@pytest.mark.usefixtures("behind_a_proxy")
async def test_experts_are_recorded_and_each_is_updated_also_from_a_second_worker_that_attaches(
    job, tiny, monkeypatch
):
    kind = "qwen3_moe"
    model = f"model.name={tiny.folder(kind)}"

    async def assert_matches(rig, seed):
        reference = tiny.reference(kind, seed)
        await rig.load(reference, version=seed)
        (sample,) = await rig.generate(PROMPT, sampling(max_new_tokens=40))
        logprobs = reference_logits(reference, PROMPT, sample.token_ids).log_softmax(-1)
        expected = logprobs[range(len(logprobs)), list(sample.token_ids)]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    def attached(url, key):
        monkeypatch.setenv("ROLLMESH_ENGINE_KEY", key)
        config = job.load(model, "rollout.engine=sglang", f"rollout.engine_url={url}")
        tokenizer = Tokenizer(config.model.source)
        return Rig(make_engine(config, tokenizer, 0), tokenizer)

    async with running_sglang(job, model, "algorithm.routing_replay=true") as owner:
        await assert_records_experts(owner, tiny.reference(kind))
        await assert_asks_again_for_lost_experts(owner, tiny.reference(kind), monkeypatch)
        await assert_matches(owner, seed=1)
        api = api_of(owner)
        with pytest.raises(InputError, match="ROLLMESH_ENGINE_KEY"):
            await attached(api.url, "wrong").engine.run()
        key = key_of(api)
        assert not any(key in " ".join(process.cmdline()) for process in server_processes())
        # As a worker leaves it that dies in the middle of an update.
        await api.post("pause_generation", mode="abort")
        await api.post("begin_weight_update")
        async with running(attached(api.url, key)) as guest:
            await assert_matches(guest, seed=2)
        with pytest.raises(Unavailable, match="changed its weights"):
            await owner.generate(PROMPT, sampling())


async def test_a_flag_that_sglang_refuses_is_named(job):
    config = job.load(*sglang_settings(), "rollout.engine_args=--no-such-flag")
    with pytest.raises(InputError, match=r"did not start.*--no-such-flag"):
        await make_engine(config, Tokenizer(config.model.source), 0).run()
