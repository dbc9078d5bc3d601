"""The torch engine's fast paths on a GPU. tests/backends runs this on the simulated one too."""

import asyncio
import re
import warnings
from functools import partial

import pytest
import torch

from rollmesh.data.tokenizer import Tokenizer
from rollmesh_rollout.engines import load_engine
from rollmesh_rollout.engines.torch.cuda import passes, probes
from tests.support import engines, lora, routing
from tests.support.engines import random_prompts, running_engine, sampling
from tests.support.models import END, reference_logits

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("not config.getoption('gpu')", reason="it needs --gpu"),
]

PROMPT = [5, 17, 99, 3, 41]
NEVER_ENDS = {END: -100.0}


async def assert_samples_as(model, rig, experts_from=None):
    prompts = random_prompts(3)
    settings = sampling(group_size=4, max_new_tokens=5, stop_token_ids=tuple(range(30)))
    groups = await asyncio.gather(
        *(
            rig.generate(ids, settings, seed, False, experts_from)
            for seed, ids in enumerate(prompts)
        )
    )
    for prompt, group in zip(prompts, groups, strict=True):
        for sample in group:
            tokens = list(sample.token_ids)
            expected = reference_logits(model, prompt, tokens).log_softmax(-1)
            chosen = expected[range(len(tokens)), tokens].tolist()
            assert sample.logprobs == pytest.approx(chosen, abs=1e-4)
            if experts_from is not None:
                own = routing.own_routing(model, [*prompt, *tokens[:-1]])
                assert routing.rows_of(sample).tolist() == own.tolist()


async def test_graphs_stay_right_through_an_update_and_a_sleep(tiny, caplog, monkeypatch):
    # So that the table grows, and moves, under the graphs.
    monkeypatch.setattr(passes, "_TABLE_ROWS", 4)
    monkeypatch.setattr(passes, "_TABLE_TOKENS", 8)
    monkeypatch.setattr(engines, "TorchEngine", partial(engines.TorchEngine, stages_weights=True))
    sizes, new = [], tiny.reference("sliding", seed=1)
    async with running_engine(tiny.folder("sliding"), max_samples=16) as rig:
        assert "is not used" not in caplog.text
        await rig.generate([1], sampling(max_new_tokens=2, logit_bias=NEVER_ENDS))
        await assert_samples_as(tiny.reference("sliding"), rig)
        await rig.load(new, version=1)
        rig.watch_python(sizes.append)
        await assert_samples_as(new, rig)
        # Only the prefill ran any Python.
        assert len(sizes) == 1
        await rig.engine.sleep()
        await rig.engine.wake()
        await assert_samples_as(new, rig)


async def test_drafts_are_verified_by_the_graphs(tiny, monkeypatch):
    monkeypatch.setattr(engines, "TorchEngine", partial(engines.TorchEngine, speculates=True))
    settings = sampling(group_size=2, max_new_tokens=30, logit_bias={40: 30.0, 41: 30.0})
    sizes, tokens, logprobs, steps = [], [[], []], [[], []], 0
    async with running_engine(tiny.folder("sliding"), max_samples=8) as rig:
        await rig.generate([1], sampling(max_new_tokens=2, logit_bias=NEVER_ENDS))
        rig.watch_python(sizes.append)
        async for chunks in rig.stream(PROMPT, [0, 1], settings, False):
            steps += 1
            for chunk in chunks:
                tokens[chunk.sample] += chunk.token_ids
                logprobs[chunk.sample] += chunk.logprobs

    assert steps < 30 and sizes == [len(PROMPT)]
    for ids, found in zip(tokens, logprobs, strict=True):
        both = reference_logits(tiny.reference("sliding"), PROMPT, ids)[:, 40:42].log_softmax(1)
        assert found == pytest.approx(both[range(30), [i - 40 for i in ids]].tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5"])
async def test_sinks_and_recurrent_layers_decode_with_the_kernel(tiny, kind, caplog):
    async with running_engine(tiny.folder(kind), max_samples=16) as rig:
        assert rig.causal_lm.supports_packing and "Triton attention is not" not in caplog.text
        await assert_samples_as(tiny.reference(kind), rig)


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
async def test_graphs_apply_each_new_adapter(job, tiny, tmp_path, kind, caplog):
    sizes, base, text = [], tiny.folder(kind), r".*model\.layers.*_proj"
    config = job.load(
        f"model.name={base}", "lora={rank=3, alpha=6}", "rollout.max_batch_samples=16"
    )
    tokenizer = Tokenizer(str(base))
    async with engines.running(engines.Rig(load_engine(config, tokenizer, 0), tokenizer)) as rig:
        assert "is not used" not in caplog.text
        rig.causal_lm = rig.engine._scheduler._runner._causal_lm
        rig.watch_python(sizes.append)
        for version in range(2):
            sizes.clear()
            folder = lora.save_adapter(base, tmp_path / str(version), version, target_modules=text)
            await lora.load_adapter(rig, config, folder, version)
            await lora.assert_samples_as(lora.with_peft(base, folder), rig)
        # Only the prefill ran any Python.
        assert len(sizes) == 1


async def test_experts_are_recorded_whether_or_not_the_model_can_be_a_graph(tiny):
    async with running_engine(tiny.folder("moe"), max_samples=16) as rig:
        await assert_samples_as(tiny.reference("moe"), rig, experts_from=0)


def count_waits(rig):
    """A list that gets the number of times that the host waits, in each of the engine's steps."""
    scheduler, waits = rig.engine._scheduler, []
    step = scheduler.step

    def counted_step(weights):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return step(weights)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                waits.append(sum("called a synchronizing" in str(w.message) for w in caught))

    scheduler.step = counted_step
    return waits


@pytest.mark.parametrize("top_k", [None, 8])
async def test_the_host_waits_once_for_up_to_sixteen_plain_steps(tiny, top_k):
    settings = sampling(max_new_tokens=48, top_k=top_k)
    async with running_engine(tiny.folder("llama"), 8) as rig:
        rig.tokenizer.end_token_ids = frozenset()
        waits = count_waits(rig)
        (sample,) = await rig.generate(PROMPT, settings, 0, bool(top_k))

    # After the prefill and the capture come 2, 4, 8, 16 and 16 tokens.
    assert len(sample.token_ids) == 48 and waits[2:] == [1] * 5


@pytest.mark.parametrize("has_kernel", [True, False])
async def test_the_host_waits_once_in_a_decode_step(tiny, has_kernel, monkeypatch, caplog):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("this GPU has no kernel for all experts at once")
    if not has_kernel:
        monkeypatch.setattr(probes, "load_kernel", lambda: __import__("no_triton"))
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.1}
    settings = [
        sampling(group_size=4, top_k=8, top_p=0.9, min_p=0.01, logit_bias=NEVER_ENDS),
        sampling(logit_bias=NEVER_ENDS, **penalties),
        sampling(logit_bias=NEVER_ENDS, temperature=0),
    ]
    # That kernel takes only bfloat16.
    async with running_engine(tiny.folder("moe"), 8, torch.bfloat16) as rig:
        waits = count_waits(rig)
        await asyncio.gather(
            *(rig.generate(PROMPT, each, 0, each.top_k is not None, 0) for each in settings)
        )

    assert ("is not used" not in caplog.text) == has_kernel
    # The first step is the prefill, and the second captures the graph.
    assert waits[2:] == [1] * 10


def forget_the_window(monkeypatch):
    kernel = probes.load_kernel()
    monkeypatch.setattr(
        probes, "load_kernel", lambda: lambda *given: kernel(*given[:-2], None, None)
    )


def wait_for_the_device(monkeypatch):
    kernel = probes.load_kernel()

    def waiting(layout, *given):
        assert layout.positions.max().item() >= 0
        return kernel(layout, *given)

    monkeypatch.setattr(probes, "load_kernel", lambda: waiting)


def replay_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (forget_the_window, "Triton attention is not used.* differs"),
        (wait_for_the_device, "CUDA graph replay is not used.* synchronizing"),
        (replay_nothing, "CUDA graph replay is not used.* differs"),
    ],
)
async def test_a_fast_path_that_fails_its_probe_gives_way(
    tiny, spoil, warning, monkeypatch, caplog
):
    spoil(monkeypatch)
    async with running_engine(tiny.folder("sliding"), max_samples=16) as rig:
        await assert_samples_as(tiny.reference("sliding"), rig)

    (logged,) = [line for line in caplog.messages if "is not used" in line]
    assert re.match(warning, logged)
