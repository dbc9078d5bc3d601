"""The `torch` engine, against plain transformers."""

import asyncio
import threading
from collections import Counter

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rollmesh.errors import Internal
from rollmesh.v1 import FinishReason
from tests.support.engines import (
    greedy_reference,
    load_causal_lm,
    random_prompts,
    running_engine,
    sampling,
    supports_of,
)
from tests.support.models import (
    END,
    PACKED,
    TAG,
    UNPACKED,
    reference_logits,
)

pytestmark = pytest.mark.gpu

PROMPT = [5, 17, 99, 3, 41]
NEVER_ENDS = {END: -100.0}


@pytest.mark.parametrize("kind", PACKED + UNPACKED)
async def test_greedy_output_equals_transformers_generate(tiny, kind):
    prompts = [*random_prompts(7), *random_prompts(1, longest=300), [9]]
    lengths = [3 + 4 * index for index in range(len(prompts))]
    # A batch of four, so that requests join while others are decoding.
    async with running_engine(tiny.folder(kind), max_samples=4) as rig:
        assert rig.causal_lm.supports_packing == (kind in PACKED)
        groups = await asyncio.gather(
            *(
                rig.generate(prompt, sampling(temperature=0, max_new_tokens=length))
                for prompt, length in zip(prompts, lengths, strict=True)
            )
        )

    model = tiny.reference(kind)
    for prompt, length, (sample,) in zip(prompts, lengths, groups, strict=True):
        assert sample.token_ids == greedy_reference(model, prompt, length)


@pytest.mark.parametrize("kind", PACKED + UNPACKED)
async def test_forking_and_finishing_samples_each_keep_their_own_context(tiny, kind):
    prompts = random_prompts(5)
    settings = sampling(group_size=6, max_new_tokens=30, stop_token_ids=tuple(range(20)))
    async with running_engine(tiny.folder(kind), max_samples=14) as rig:
        groups = await asyncio.gather(
            *(rig.generate(prompt, settings, seed) for seed, prompt in enumerate(prompts))
        )

    model = tiny.reference(kind)
    assert len({len(sample.token_ids) for group in groups for sample in group}) > 4
    for prompt, group in zip(prompts, groups, strict=True):
        for sample in group:
            logprobs = reference_logits(model, prompt, sample.token_ids).log_softmax(-1)
            expected = logprobs.gather(1, torch.tensor([*sample.token_ids])[:, None])[:, 0]
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"top_k": 9}, [TopKLogitsWarper(9)]),
        ({"top_k": 30, "top_p": 0.7}, [TopKLogitsWarper(30), TopPLogitsWarper(0.7)]),
        ({"top_k": 30, "min_p": 0.3}, [TopKLogitsWarper(30), MinPLogitsWarper(0.3)]),
        ({"top_k": 4000, "top_p": 0.5}, [TopPLogitsWarper(0.5)]),
    ],
)
async def test_supports_and_logprobs_are_those_of_transformers_sampler(tiny, settings, warpers):
    async with running_engine(tiny.folder("llama")) as rig:
        wanted = sampling(temperature=0.6, group_size=4, **settings)
        group = await rig.generate(PROMPT, wanted, record=True)

    warp = LogitsProcessorList([TemperatureLogitsWarper(0.6), *warpers])
    for sample in group:
        kept = warp(None, reference_logits(tiny.reference("llama"), PROMPT, sample.token_ids))
        assert [sorted(support) for support in supports_of(sample)] == [
            row.isfinite().nonzero()[:, 0].tolist() for row in kept
        ]
        expected = kept.log_softmax(-1)[range(len(kept)), list(sample.token_ids)]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("top_k", [None, 5])
async def test_tokens_are_drawn_as_often_as_their_probability_says(tiny, top_k):
    settings = sampling(temperature=0.5, top_k=top_k, group_size=1000, max_new_tokens=1)
    async with running_engine(tiny.folder("llama")) as rig:
        groups = [await rig.generate(PROMPT, settings, seed) for seed in range(4)]

    logits = reference_logits(tiny.reference("llama"), PROMPT, [0]) / 0.5
    expected = (TopKLogitsWarper(top_k)(None, logits) if top_k else logits).softmax(-1)[0]
    counts = Counter(sample.token_ids[0] for group in groups for sample in group)
    shares = [counts[token] / 4000 for token in range(len(expected))]
    assert shares == pytest.approx(expected.tolist(), abs=0.025)


async def test_a_group_is_prefilled_once_and_finished_samples_leave_the_batch(tiny):
    passes = []
    settings = sampling(group_size=16, max_new_tokens=20, stop_token_ids=tuple(range(60)))
    async with running_engine(tiny.folder("llama")) as rig:
        rig.take_single_steps()
        rig.watch_passes(passes.append)
        group = await rig.generate(PROMPT, settings)

    responses = [tuple(sample.token_ids) for sample in group]
    distinct_unfinished = [
        len({response[:length] for response in responses if len(response) > length})
        for length in range(1, max(map(len, responses)))
    ]
    assert passes == [len(PROMPT), *distinct_unfinished]
    assert passes[-1] < passes[1]


async def test_a_weight_update_after_seven_tokens_leaves_five_more_and_no_end_token(tiny):
    settings = sampling(temperature=0, logit_bias=NEVER_ENDS)
    new_model = tiny.reference("llama", seed=1)
    passes, seventh_began, swap_is_queued = [], threading.Event(), threading.Event()

    def pause_in_the_seventh(size):
        passes.append(size)
        if len(passes) == 7:
            seventh_began.set()
            swap_is_queued.wait(10)

    async with running_engine(tiny.folder("llama")) as rig:
        rig.watch_passes(pause_in_the_seventh)
        running = asyncio.create_task(rig.generate(PROMPT, settings))
        await asyncio.to_thread(seventh_began.wait, 10)
        swap = asyncio.create_task(rig.load(new_model, version=1))
        await asyncio.sleep(0.01)
        swap_is_queued.set()
        await swap
        (later,) = await rig.generate(PROMPT, settings)
        (sample,) = await running

    spans = [(span.version, span.start, span.end) for span in sample.version_spans]
    assert spans == [(0, 0, 7), (1, 7, 12)]
    assert sample.finish_reason == FinishReason.FINISH_REASON_LENGTH
    assert END not in sample.token_ids
    assert sample.token_ids[:7] == greedy_reference(tiny.reference("llama"), PROMPT, 7)
    # The later request shares the prompt, but nothing that the old weights cached.
    assert later.token_ids == greedy_reference(new_model, PROMPT, 12, suppress_tokens=[END])


async def test_an_update_reaches_fused_experts(tiny):
    new_model = tiny.reference("moe", seed=1)
    async with running_engine(tiny.folder("moe")) as rig:
        await rig.load(new_model, version=1)
        (sample,) = await rig.generate(PROMPT, sampling())

    logprobs = reference_logits(new_model, PROMPT, sample.token_ids).log_softmax(-1)
    expected = logprobs[range(len(logprobs)), list(sample.token_ids)]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_an_update_in_bfloat16_reaches_a_layer_that_stays_in_float32(tiny):
    new_model = tiny.reference("hunyuan", seed=1).bfloat16()
    async with running_engine(tiny.folder("hunyuan"), dtype=torch.bfloat16) as rig:
        assert rig.causal_lm.supports_packing
        await rig.load(new_model, version=1)
        (sample,) = await rig.generate(PROMPT, sampling())

    logprobs = reference_logits(new_model.float(), PROMPT, sample.token_ids).log_softmax(-1)
    expected = logprobs[range(len(logprobs)), list(sample.token_ids)]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=0.25)


async def test_the_text_keeps_a_special_tag_but_not_the_end_token(tiny):
    async with running_engine(tiny.folder("llama")) as rig:
        bias = {TAG: 100.0, END: 70.0}
        (sample,) = await rig.generate(PROMPT, sampling(logit_bias=bias, presence_penalty=100.0))

    assert (sample.token_ids, sample.text) == ([TAG, END], "<tag>")
    assert sample.finish_reason == FinishReason.FINISH_REASON_STOP


async def test_the_repetition_penalty_is_that_of_transformers(tiny):
    async with running_engine(tiny.folder("gpt2")) as rig:
        settings = sampling(temperature=0, repetition_penalty=1.7, max_new_tokens=20)
        (sample,) = await rig.generate(PROMPT, settings)

    model = tiny.reference("gpt2")
    assert sample.token_ids == greedy_reference(model, PROMPT, 20, repetition_penalty=1.7)
    assert sample.token_ids != greedy_reference(model, PROMPT, 20)


async def test_presence_and_frequency_penalties_count_the_response_so_far(tiny):
    settings = sampling(presence_penalty=-4.0, frequency_penalty=0.7, max_new_tokens=20)
    async with running_engine(tiny.folder("llama")) as rig:
        (sample,) = await rig.generate(PROMPT, settings)

    logits = reference_logits(tiny.reference("llama"), PROMPT, sample.token_ids)
    for place, row in enumerate(logits):
        for token, count in Counter(sample.token_ids[:place]).items():
            row[token] -= -4.0 + 0.7 * count
    expected = logits.log_softmax(-1)[range(len(logits)), list(sample.token_ids)]
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_closing_a_stream_takes_its_rows_out_of_the_batch(tiny):
    passes = []
    async with running_engine(tiny.folder("llama")) as rig:
        endless = sampling(group_size=8, max_new_tokens=400, logit_bias=NEVER_ENDS)
        stream = rig.stream(PROMPT, range(8), endless, False)
        await anext(stream)
        await stream.aclose()
        await rig.generate([1], sampling(max_new_tokens=2))
        rig.watch_passes(passes.append)
        await rig.generate([1], sampling(max_new_tokens=3, logit_bias=NEVER_ENDS))

    assert passes == [1, 1, 1]


async def test_logits_that_are_not_finite_fail_the_request_and_not_the_engine(tiny):
    async with running_engine(tiny.folder("qwen3")) as rig:
        rig.causal_lm.model.get_input_embeddings().weight.data[200] = torch.nan
        with pytest.raises(Internal, match="not finite"):
            await rig.generate([200], sampling())
        (sample,) = await rig.generate(PROMPT, sampling(temperature=0, max_new_tokens=2))

    assert sample.token_ids == greedy_reference(tiny.reference("qwen3"), PROMPT, 2)


@pytest.mark.parametrize("kind", PACKED)
def test_models_pack_in_bfloat16_too(tiny, kind):
    assert load_causal_lm(tiny.folder(kind), torch.bfloat16).supports_packing
