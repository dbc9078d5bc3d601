"""Speculation in the torch engine saves steps, and changes no sample."""

import asyncio

import pytest
import torch

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh_rollout.engines import load_engine
from rollmesh_rollout.engines.torch import engine
from rollmesh_rollout.engines.torch.drafts import Drafter
from rollmesh_rollout.engines.torch.packed_runner import PackedRunner
from tests.support import routing
from tests.support.engines import (
    Rig,
    greedy_reference,
    random_prompts,
    running,
    running_engine,
    sampling,
    supports_of,
)
from tests.support.models import END, reference_logits

pytestmark = pytest.mark.gpu

# With so few tokens in play, contexts recur, and a guess is often right and often wrong.
FEW = {40: 30.0, 41: 29.0, 42: 28.5, END: 25.0}
SETTINGS = sampling(group_size=3, max_new_tokens=40, top_k=4, logit_bias=FEW, frequency_penalty=0.1)


def speculating(folder):
    return running_engine(folder, 32, cache_tokens=2000, speculates=True)


def count_calls(monkeypatch, name):
    calls, method = [], getattr(PackedRunner, name)
    monkeypatch.setattr(PackedRunner, name, lambda *given: calls.append(1) or method(*given))
    return calls


@pytest.fixture(autouse=True)
def eager_drafts(monkeypatch):
    monkeypatch.setattr(engine, "_STEP_ROWS", {"cpu": 100, "cuda": 100})


@pytest.mark.parametrize(
    ("kind", "cache_tokens"), [("llama", 2000), ("sliding", 120), ("moe", 2000), ("gpt_oss", 2000)]
)
async def test_tokens_logprobs_supports_and_experts_stay_the_same(
    tiny, monkeypatch, kind, cache_tokens
):
    steps, rewinds = count_calls(monkeypatch, "advance"), count_calls(monkeypatch, "rewind")
    prompts, experts_from = random_prompts(2), 0 if kind == "moe" else None
    results, step_counts = [], []
    for speculates in (False, True):
        steps.clear()
        async with running_engine(
            tiny.folder(kind), 32, speculates=speculates, cache_tokens=cache_tokens
        ) as rig:
            groups = await asyncio.gather(
                *(
                    rig.generate(prompt, SETTINGS, seed, True, experts_from)
                    for seed, prompt in enumerate(prompts)
                )
            )
        assert rig.engine._scheduler._runner.free_tokens == cache_tokens - 1
        assert bool(rig.engine._scheduler.evictions) == (cache_tokens < 2000)
        results.append(groups)
        step_counts.append(len(steps))

    assert rewinds and step_counts[1] < step_counts[0]
    model = tiny.reference(kind)
    for prompt, plain_group, group in zip(prompts, *results, strict=True):
        for plain, sample in zip(plain_group, group, strict=True):
            tokens = list(sample.token_ids)
            assert (tokens, sample.finish_reason) == (plain.token_ids, plain.finish_reason)
            logits = reference_logits(model, prompt, tokens)
            logits[:, list(FEW)] += torch.tensor(list(FEW.values()))
            for place, token in enumerate(tokens):
                logits[place + 1 :, token] -= SETTINGS.frequency_penalty
            kept, ids = logits.topk(SETTINGS.top_k)
            assert supports_of(sample) == ids.tolist()
            expected = logits[range(len(tokens)), tokens] - kept.logsumexp(-1)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            if kind == "moe":
                own = routing.own_routing(model, [*prompt, *tokens[:-1]])
                assert routing.rows_of(sample).tolist() == own.tolist()


async def test_a_next_turn_finds_only_the_kept_tokens_in_the_prefix_cache(tiny, monkeypatch):
    rewinds, ids = count_calls(monkeypatch, "rewind"), [5, 17, 99]
    settings = sampling(max_new_tokens=25, logit_bias={40: 30.0, 41: 30.0})
    async with speculating(tiny.folder("llama")) as rig:
        for seed in range(3):
            stream = rig.stream(ids[:], [seed], settings, False, shares_prefix=True)
            chunks = [chunk async for step in stream for chunk in step]
            tokens = [chunk.token_ids[0] for chunk in chunks]
            logits = reference_logits(tiny.reference("llama"), ids, tokens)
            logprobs = logits[:, 40:42].log_softmax(1)
            expected = logprobs[range(25), [token - 40 for token in tokens]].tolist()
            assert [each.logprobs[0] for each in chunks] == pytest.approx(expected, abs=1e-4)
            ids += [*tokens, 9]

    assert rewinds


async def test_a_draft_ends_before_a_stop_string(tiny):
    settings = sampling(temperature=0, max_new_tokens=30, logit_bias={40: 100.0})
    async with speculating(tiny.folder("llama")) as rig:
        stop = (rig.tokenizer.decode([40] * 7),)
        (sample,) = await rig.generate([40] * 9, settings.model_copy(update={"stop": stop}))

    assert sample.token_ids == [40] * 7


@pytest.mark.parametrize("kind", ["qwen3_5", "mamba"])
async def test_a_model_whose_state_cannot_be_taken_back_gets_no_draft(tiny, kind):
    prompt, settings = [40, 41] * 4, sampling(temperature=0, logit_bias={40: 100.0})
    async with speculating(tiny.folder(kind)) as rig:
        steps = [step async for step in rig.stream(prompt, [0], settings, False)]

    assert [len(step) for step in steps] == [1] * 12


async def test_a_job_speculates_if_it_says_so(job, tiny):
    settings, step_counts = sampling(temperature=0, max_new_tokens=60), []
    for value in ("true", "false"):
        config = job.load(f"model.name={tiny.folder('llama')}", f"rollout.speculate={value}")
        tokenizer = Tokenizer(config.model.source)
        async with running(Rig(load_engine(config, tokenizer, 0), tokenizer)) as rig:
            looping = settings.model_copy(update={"logit_bias": {40: 100.0}})
            step_counts.append(len([_ async for _ in rig.stream([1], [0], looping, False)]))
            (sample,) = await rig.generate([5, 17], settings)
        assert sample.token_ids == greedy_reference(tiny.reference("llama"), [5, 17], 60)

    assert step_counts[0] < 30 and step_counts[1] == 60
    with pytest.raises(InputError, match=r'rollout\.speculate needs rollout\.engine = .*"torch"'):
        job.load("rollout.speculate=true", "rollout.engine=sglang")


def test_a_drafter_copies_from_the_prompt_and_from_other_responses_while_that_works():
    drafter = Drafter([1, 2, 3, 4, 5])
    assert list(drafter.draft([9, 2, 3], 0)) == [4, 5]
    for length in range(1, 5):
        drafter.learn([7, 8, 9, 6][:length])
    assert list(drafter.draft([0, 7, 8], 0)) == [9, 6]
    assert list(drafter.draft([0, 7, 8], 0.3)) == [9]
    for wrong in range(10, 15):
        drafter.learn([wrong, 2, 3, wrong])
    assert list(drafter.draft([0, 7, 8], 0.3)) == []
