"""The torch engine when its KV cache is full, and asleep, against plain transformers."""

import asyncio
import random

import pytest
import torch

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import Internal, InvalidArgument
from rollmesh.utils.aio import cancel
from rollmesh_rollout.engines.torch import engine, plain_attention
from rollmesh_rollout.sample_builder import SampleBuilder
from tests.support import routing
from tests.support.engines import (
    Rig,
    load_causal_lm,
    random_prompts,
    running_engine,
    sampling,
    supports_of,
)
from tests.support.models import END, reference_logits

pytestmark = pytest.mark.gpu

PROMPT = [5, 17, 99, 3, 41]
NEVER_ENDS = {END: -100.0}


def prefill_in_chunks(monkeypatch, tokens):
    monkeypatch.setattr(engine, "_PREFILL_TOKENS", {"cpu": tokens, "cuda": tokens})


def cache_bytes(rig):
    return sum(
        each.nbytes for layer in rig.engine._scheduler._runner._cache._layers for each in layer
    )


def endless_logprobs(model, prompt, tokens):
    logits = reference_logits(model, prompt, tokens)
    logits[:, END] -= 100
    return logits.log_softmax(-1)[range(len(tokens)), list(tokens)].tolist()


@pytest.mark.parametrize(
    "kind", ["qwen3", "sliding", "moe", "mamba", "longrope", "qwen3_5", "gpt_oss"]
)
async def test_evicted_samples_resume_as_if_nothing_had_happened(tiny, kind, monkeypatch):
    prompts, experts_from = random_prompts(4), 0 if kind == "moe" else None
    settings = [
        sampling(group_size=3, max_new_tokens=length, top_k=20, frequency_penalty=0.5)
        for length in (45, 6, 30, 20)
    ]

    async def sample_all(cache_tokens):
        async with running_engine(tiny.folder(kind), cache_tokens=cache_tokens) as rig:
            groups = await asyncio.gather(
                *(
                    rig.generate(prompt, settings[seed], seed, True, experts_from)
                    for seed, prompt in enumerate(prompts)
                )
            )
        return groups, rig.engine._scheduler.evictions

    undisturbed, no_evictions = await sample_all(2000)
    prefill_in_chunks(monkeypatch, 9)
    monkeypatch.setattr(plain_attention, "_BLOCK_TOKENS", 100)
    groups, evictions = await sample_all(100)

    assert no_evictions == 0 < evictions
    model = tiny.reference(kind)
    for prompt, group, expected_group in zip(prompts, groups, undisturbed, strict=True):
        for sample, expected in zip(group, expected_group, strict=True):
            tokens = list(sample.token_ids)
            assert tokens == expected.token_ids
            assert sample.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
            if kind == "longrope":
                # One pass of transformers would give every position the long frequencies.
                continue
            logits = reference_logits(model, prompt, tokens)
            for place, token in enumerate(tokens):
                logits[place + 1 :, token] -= 0.5
            kept, ids = logits.topk(20)
            assert [*map(sorted, supports_of(sample))] == ids.sort().values.tolist()
            logprobs = logits[range(len(tokens)), tokens] - kept.logsumexp(-1)
            assert sample.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
            if kind == "moe":
                own = routing.own_routing(model, [*prompt, *tokens[:-1]])
                assert routing.rows_of(sample).tolist() == own.tolist()


async def test_short_samples_run_together_and_the_oldest_finish_first(tiny):
    passes, finished = [], []
    settings = sampling(max_new_tokens=40, logit_bias=NEVER_ENDS)

    async def finish(index):
        await rig.generate([index], settings, index)
        finished.append(index)

    async with running_engine(tiny.folder("llama"), cache_tokens=200) as rig:
        rig.watch_passes(passes.append)
        await asyncio.gather(*map(finish, range(30)))
        assert cache_bytes(rig) == 200 * rig.causal_lm.cache_bytes_per_token

    # At their full length, the cache holds four.
    assert passes[0] == 30
    assert finished == list(range(30))


async def test_a_long_prompt_is_prefilled_in_chunks(tiny, monkeypatch):
    prefill_in_chunks(monkeypatch, 64)
    passes, prompt = [], random.Random(0).choices(range(256), k=200)
    async with running_engine(tiny.folder("llama"), cache_tokens=300) as rig:
        rig.watch_passes(passes.append)
        (sample,) = await rig.generate(prompt, sampling(max_new_tokens=1, logit_bias=NEVER_ENDS))

    assert passes == [64, 64, 64, 8]
    expected = endless_logprobs(tiny.reference("llama"), prompt, sample.token_ids)
    assert sample.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
async def test_a_sample_that_cannot_fit_alone_is_refused_and_the_others_go_on(tiny, kind):
    async with running_engine(tiny.folder(kind), cache_tokens=20) as rig:
        long_prompt, long_response, fitting = await asyncio.gather(
            rig.generate(list(range(20)), sampling()),
            rig.generate(PROMPT, sampling(max_new_tokens=16, logit_bias=NEVER_ENDS)),
            rig.generate(PROMPT, sampling(max_new_tokens=15, group_size=3, logit_bias=NEVER_ENDS)),
            return_exceptions=True,
        )

    assert isinstance(long_prompt, InvalidArgument)
    assert "a prompt of 20 tokens" in str(long_prompt)
    assert "response of 16 does not fit the engine's KV cache of 20 tokens" in str(long_response)
    assert [len(sample.token_ids) for sample in fitting] == [15] * 3


async def test_the_prefix_cache_gives_way_to_running_samples_and_stays_right(tiny, monkeypatch):
    prefill_in_chunks(monkeypatch, 16)
    rng, model = random.Random(0), tiny.reference("llama")

    async def converse(seed):
        ids = [1, 2, 3, *rng.choices(range(2), k=6)]
        for _ in range(4):
            settings = sampling(max_new_tokens=rng.randint(1, 12), logit_bias=NEVER_ENDS)
            stream = rig.stream(ids[:], [seed], settings, False, shares_prefix=True)
            chunks = [chunk async for (chunk,) in stream]
            tokens = [chunk.token_ids[0] for chunk in chunks]
            expected = endless_logprobs(model, ids, tokens)
            assert [chunk.logprobs[0] for chunk in chunks] == pytest.approx(expected, abs=1e-4)
            ids += [*tokens, 9]

    async with running_engine(tiny.folder("llama"), cache_tokens=90) as rig:
        await asyncio.gather(*map(converse, range(12)))
        runner = rig.engine._scheduler._runner
        assert rig.engine._scheduler.evictions
        assert runner.free_tokens == 89 == runner._cache.empty + len(runner._prefix_cache)


async def test_asleep_it_holds_no_cache_and_requests_go_on_with_the_new_weights(tiny):
    settings = sampling(max_new_tokens=300, logit_bias=NEVER_ENDS)
    old, new, passes = tiny.reference("llama"), tiny.reference("llama", seed=1), []
    async with running_engine(tiny.folder("llama"), cache_tokens=1000) as rig:
        builder = SampleBuilder(rig.tokenizer)
        stream = rig.stream(PROMPT, [0], settings, False, shares_prefix=True)
        builder.extend(*await anext(stream))
        await rig.engine.sleep()
        await rig.engine.sleep()
        rig.watch_passes(passes.append)
        rig.engine._timeout_s = 0.01
        later = asyncio.create_task(rig.generate(PROMPT, sampling(logit_bias=NEVER_ENDS)))
        await rig.load(new, version=1)
        await asyncio.sleep(0.05)
        assert (cache_bytes(rig), passes) == (0, [])
        rig.engine._timeout_s = None
        await rig.engine.wake()
        async for (chunk,) in stream:
            builder.extend(chunk)
        (fresh,) = await later

    sample = builder.to_sample(1.0)
    before, after = sample.version_spans
    assert (before.version, after.version, after.end) == (0, 1, 300)
    by_old, by_new = (endless_logprobs(model, PROMPT, sample.token_ids) for model in (old, new))
    expected = by_old[: before.end] + by_new[before.end :]
    assert sample.logprobs == pytest.approx(expected, abs=1e-4)
    assert fresh.logprobs == pytest.approx(endless_logprobs(new, PROMPT, fresh.token_ids), abs=1e-4)


async def test_a_prefill_that_an_update_interrupts_starts_again(tiny, monkeypatch):
    prefill_in_chunks(monkeypatch, 1)
    prompt, new = random.Random(0).choices(range(256), k=200), tiny.reference("llama", seed=1)
    loop, has_begun = asyncio.get_running_loop(), asyncio.Event()

    def tell(_):
        loop.call_soon_threadsafe(has_begun.set)

    async with running_engine(tiny.folder("llama"), cache_tokens=300) as rig:
        rig.watch_passes(tell)
        request = asyncio.create_task(rig.generate(prompt, sampling(logit_bias=NEVER_ENDS)))
        await has_begun.wait()
        await rig.load(new, version=1)
        (sample,) = await request

    assert [span.version for span in sample.version_spans] == [1]
    assert sample.logprobs == pytest.approx(
        endless_logprobs(new, prompt, sample.token_ids), abs=1e-4
    )


async def test_running_out_of_memory_ends_the_engine_only_if_no_step_has_worked(tiny):
    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    causal_lm, tokenizer = (
        load_causal_lm(tiny.folder("llama")),
        Tokenizer(str(tiny.folder("llama"))),
    )
    rig = Rig(engine.TorchEngine(causal_lm, tokenizer, 8), tokenizer, causal_lm)
    main_loop = asyncio.create_task(rig.engine.run())
    await rig.generate(PROMPT, sampling())
    rig.watch_passes(run_out)
    with pytest.raises(Internal, match="out of memory"):
        await rig.generate(PROMPT, sampling())
    request = asyncio.create_task(rig.generate(PROMPT, sampling()))
    with pytest.raises(torch.OutOfMemoryError):
        await main_loop
    await cancel(request)
