"""Multi-step decoding spares the host its waits, and changes no sample."""

import asyncio

import pytest
import torch

from rollmesh_rollout.engines.torch import engine, sampler
from tests.support.engines import (
    random_prompts,
    running_engine,
    sampling,
    supports_of,
)
from tests.support.models import reference_logits

pytestmark = pytest.mark.gpu

STOPS = tuple(range(0, 256, 40))


def running_with_steps(folder, monkeypatch, steps, cache_tokens=2000):
    monkeypatch.setattr(engine, "_MOST_STEPS", {"cpu": steps, "cuda": steps})
    return running_engine(folder, 32, cache_tokens=cache_tokens)


@pytest.mark.parametrize(
    ("kind", "cache_tokens", "top_k"),
    [("llama", 2000, 3), ("sliding", 120, 3), ("moe", 2000, None)],
)
async def test_samples_that_part_and_stop_between_two_waits_stay_the_same(
    tiny, monkeypatch, kind, cache_tokens, top_k
):
    prompts, results, waits = random_prompts(3), [], []
    # So cold that a group's samples keep together for a while.
    settings = sampling(
        group_size=3, max_new_tokens=37, top_k=top_k, temperature=0.3, stop_token_ids=STOPS
    )
    for steps in (1, 8):
        async with running_with_steps(tiny.folder(kind), monkeypatch, steps, cache_tokens) as rig:
            scheduler, calls = rig.engine._scheduler, []
            scheduler.step = lambda w, step=scheduler.step, calls=calls: calls.append(1) or step(w)
            groups = (rig.generate(ids, settings, n, bool(top_k)) for n, ids in enumerate(prompts))
            results.append(await asyncio.gather(*groups))
        assert scheduler._runner.free_tokens == cache_tokens - 1
        assert bool(scheduler.evictions) == (cache_tokens < 2000)
        waits.append(len(calls))

    assert waits[1] < 0.6 * waits[0]
    assert len({len(sample.token_ids) for group in results[1] for sample in group}) > 2
    for prompt, plain_group, group in zip(prompts, *results, strict=True):
        for plain, sample in zip(plain_group, group, strict=True):
            tokens = list(sample.token_ids)
            assert (tokens, sample.finish_reason) == (plain.token_ids, plain.finish_reason)
            logits = reference_logits(tiny.reference(kind), prompt, tokens) / settings.temperature
            kept, ids = logits.topk(top_k or logits.shape[1])
            assert not top_k or supports_of(sample) == ids.tolist()
            expected = logits[range(len(tokens)), tokens] - kept.logsumexp(-1)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=5e-4)


async def test_a_next_turn_finds_no_token_from_after_a_stop_in_the_prefix_cache(tiny, monkeypatch):
    ids, settings, longest = [5, 17, 99], sampling(max_new_tokens=30, stop_token_ids=STOPS), 0
    async with running_with_steps(tiny.folder("llama"), monkeypatch, 8) as rig:
        for seed in range(4):
            stream = rig.stream(ids[:], [seed], settings, False, shares_prefix=True)
            chunks = [chunk async for step in stream for chunk in step]
            tokens = [token for chunk in chunks for token in chunk.token_ids]
            logprobs = reference_logits(tiny.reference("llama"), ids, tokens).log_softmax(1)
            expected = logprobs[range(len(tokens)), tokens].tolist()
            assert [x for each in chunks for x in each.logprobs] == pytest.approx(
                expected, abs=1e-4
            )
            ids += [*tokens, 9]
            longest = max(longest, *(len(chunk.token_ids) for chunk in chunks))

    assert longest == 7


@pytest.mark.parametrize("width", [5, 128, 300, 1024])
def test_drawing_a_block_first_gives_the_token_that_one_long_sum_gives(width):
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.rand(6, width, generator=generator) ** 8
    probabilities[:3, : width // 2] = probabilities[3:, width // 2 :] = 0
    uniforms = torch.rand(6, 200, generator=generator, dtype=torch.float64)
    sums = probabilities.double().cumsum(1)
    expected = (sums[:, None] <= (uniforms * sums[:, -1:])[..., None]).sum(2)
    assert torch.equal(sampler._inverse_cdf(probabilities, uniforms), expected)
    ends = torch.tensor([[0, 1 - 2**-53]] * 6, dtype=torch.float64)
    assert probabilities.gather(1, sampler._inverse_cdf(probabilities, ends)).all()
