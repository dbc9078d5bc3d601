"""The torch engine at a real model's shape, in bfloat16, against plain transformers."""

import asyncio
import logging

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common.random_job import write_job
from rollmesh.config.load import load_config
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.loading import pick_device
from rollmesh_rollout.engines import load_engine
from tests.support.engines import Rig, random_prompts, running, sampling
from tests.support.models import reference_logits

pytestmark = pytest.mark.gpu


async def test_it_decodes_with_no_fallback_before_and_after_new_weights(new_model, on_gpu, caplog):
    caplog.set_level(logging.INFO, "rollmesh_rollout")
    folder, longest = new_model(), 300 if on_gpu else 12
    config = load_config(write_job(folder, 8, longest), ["model.dtype=bfloat16"])
    tokenizer, device = Tokenizer(config.model.source), pick_device(None)
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16)
    prompts = random_prompts(5, longest)

    def gaps(reference, groups):
        found = []
        for prompt, samples in zip(prompts, groups, strict=True):
            for sample in samples:
                ids = list(sample.token_ids)
                with device:
                    logits = reference_logits(reference, prompt, ids)
                expected = logits.float().log_softmax(-1).cpu()[range(len(ids)), ids]
                found.append((torch.tensor([*sample.logprobs]) - expected).abs())
        return torch.cat(found)

    async with running(Rig(load_engine(config, tokenizer, 0), tokenizer)) as rig:
        for version in range(2):
            await rig.load(model.to("cpu", torch.bfloat16), version)
            # They end at different times, so the batch has several sizes.
            limits = [sampling(group_size=3, max_new_tokens=longest // n) for n in range(1, 6)]
            groups = await asyncio.gather(*map(rig.generate, prompts, limits))
            found = gaps(model.to(device, torch.float32), groups)
            print(f"The mean gap is {found.mean():.4f} nats, and the largest {found.max():.4f}")
            assert found.mean() < 0.04 and found.max() < 0.3
            # A graph that kept the old weights would now be far off.
            model.model.norm.weight.data *= -1
            model.model.layers[0].mlp.down_proj.weight.data *= -1
            assert gaps(model, groups).mean() > 0.08

    if on_gpu:
        assert "is not used" not in caplog.text
        assert "decoding with Triton attention, fused layers, CUDA graphs" in caplog.messages
