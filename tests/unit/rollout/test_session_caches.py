"""The torch engine's caches under sessions, against plain transformers."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass

import pytest
import torch
import transformers as tf

from rollmesh.generation.model_input import ModelInput
from rollmesh.v1 import Group
from tests.support import routing
from tests.support.engines import running_engine, sampling
from tests.support.models import END, reference_logits
from tests.support.sessions import (
    all_ids,
    ask,
    behaviour_logprobs,
    caller_folder,
    chat_folder,
    episode_context,
    open_session,
    reference_logprobs,
    samples_of,
    three_turns,
    user,
)

pytestmark = pytest.mark.gpu


async def test_turns_reuse_their_prefix_until_the_weights_change(tiny):
    folder, passes = caller_folder(tiny), []
    old, new = (tf.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    for layer in new.model.layers:
        layer.self_attn.v_proj.weight.data *= 1.1
    async with running_engine(folder) as rig:
        rig.take_single_steps()
        rig.watch_passes(passes.append)
        context = episode_context(rig.engine, rig.tokenizer)
        first = await three_turns(context, 0)
        assert sum(passes) == len(all_ids(first)) - 1
        passes.clear()
        second = await three_turns(context, 1)
        assert sum(passes) == len(second.token_ids)
        spanning = await three_turns(context, 2, lambda: rig.load(new, version=1))

    assert [span.version for span in spanning.version_spans] == [0, 0, 1]
    last = spanning.version_spans[-1].start - len(spanning.token_ids)
    before, after = (reference_logprobs(model, spanning) for model in (old, new))
    assert (before - after)[last:].abs().max() > 1e-3
    expected = torch.cat([before[:last], after[last:]])
    torch.testing.assert_close(behaviour_logprobs(spanning), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["sliding", "moe", "mamba"])
async def test_forked_sequences_score_as_they_were_sampled_with_their_experts(tiny, kind):
    async def episode(seed):
        async with open_session(context, seed) as (session, client):
            messages = [user("x" * seed)]
            for _ in range(2):
                messages += [(await ask(client, messages, max_tokens=6)).message, user("and?")]
            await asyncio.gather(*(ask(client, [*messages, user(n)], max_tokens=6) for n in "12"))
        return samples_of(session)

    async with running_engine(chat_folder(tiny, kind)) as rig:
        context = episode_context(rig.engine, rig.tokenizer, experts=kind == "moe")
        episodes = await asyncio.gather(*map(episode, (1, 2, 150)))
    for samples in episodes:
        assert sorted(len(sample.version_spans) for sample in samples) == [1, 3]
        for sample in Group(samples=samples).samples:
            sample.reward, model = 0, tiny.reference(kind)
            expected = reference_logprobs(model, sample)
            torch.testing.assert_close(behaviour_logprobs(sample), expected, rtol=0, atol=1e-4)
            if kind == "moe":
                assert (
                    routing.rows_of(sample) == routing.own_routing(model, all_ids(sample)[:-1])
                ).all()


async def test_a_cache_that_older_weights_had_a_part_in_is_never_kept(tiny):
    async with running_engine(chat_folder(tiny)) as rig:
        draw = {"logit_bias": {END: -100.0}, "max_new_tokens": 200}
        settings = episode_context(rig.engine, rig.tokenizer, draw=draw).parsed.sampling
        ids, passes = [5, 6, 7], []
        async for (chunk,) in rig.stream(ids[:], [0], settings, False, shares_prefix=True):
            ids += chunk.token_ids
            if len(ids) == 4:
                await rig.load(tiny.reference("llama", seed=1), version=1)
        assert chunk.weights.version == 1
        rig.watch_passes(passes.append)
        once = settings.model_copy(update={"max_new_tokens": 1})
        for _ in range(2):
            assert [_ async for _ in rig.stream(ids, [0], once, False, shares_prefix=True)]
    assert passes == [len(ids), 1]


@pytest.mark.parametrize("kind", ["llama", "sliding"])
async def test_prompts_that_begin_alike_hold_one_cache_of_one_version(tiny, kind):
    stem = list(range(40, 80))
    settings = sampling(logit_bias={END: -100.0}, max_new_tokens=400)

    async def assert_right(prompt, seed):
        short = settings.model_copy(update={"max_new_tokens": 5})
        stream = rig.stream(prompt, [0], short, False, shares_prefix=True)
        chunks = [chunk async for (chunk,) in stream]
        ids = [chunk.token_ids[0] for chunk in chunks]
        logits = reference_logits(tiny.reference(kind, seed), prompt, ids)
        logits[:, END] -= 100
        expected = logits.log_softmax(-1)[range(5), ids].tolist()
        assert [chunk.logprobs[0] for chunk in chunks] == pytest.approx(expected, abs=1e-4)

    async with running_engine(tiny.folder(kind)) as rig:
        runner, copies = rig.engine._scheduler._runner, []
        rig.watch_passes(lambda _: copies.append(len({row.group for row in runner._rows})))
        async with aclosing(rig.stream(stem, [0], settings, False, shares_prefix=True)) as first:
            await anext(first)
            alike = stem, stem[:30], [*stem, 1, 2], [*stem[:25], *range(20)]
            await asyncio.gather(*(assert_right(prompt, seed=0) for prompt in alike))
            assert set(copies) == {1}
            await rig.load(tiny.reference(kind, seed=1), version=1)
            await assert_right(stem, seed=1)


@dataclass(frozen=True)
class Marked(ModelInput):
    """Its fifth token stands for something that the ids do not show, as an image's would."""

    mark: int = 0

    @property
    def prefix_keys(self):
        return [*self.token_ids[:4], -self.mark, *self.token_ids[5:]]


async def test_inputs_with_the_same_ids_share_cache_only_as_far_as_their_keys_agree(tiny):
    def stream(mark, max_new_tokens):
        settings = sampling(logit_bias={END: -100.0}, max_new_tokens=max_new_tokens)
        return rig.engine.generate(
            Marked(range(40, 60), mark=mark), [0], settings, False, shares_prefix=True
        )

    async def finish(mark):
        assert [chunks async for chunks in stream(mark, 1)]

    passes, copies = [], []
    async with running_engine(tiny.folder("llama")) as rig:
        rig.watch_passes(passes.append)
        # In the prefix cache.
        for mark in (1, 1, 2):
            await finish(mark)
        assert passes == [20, 1, 16]
        # In the tree of one prefill.
        await asyncio.gather(finish(3), finish(4))
        assert sum(passes[3:]) == 2 * 16
        # In the running batch.
        runner = rig.engine._scheduler._runner
        rig.watch_passes(lambda _: copies.append(len({row.group for row in runner._rows})))
        async with aclosing(stream(1, 400)) as running:
            await anext(running)
            await finish(2)
        assert max(copies) == 2
