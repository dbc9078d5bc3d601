"""Checks the engine's Triton kernels without a GPU. A process can do only one of the two.

With TRITON_INTERPRET=1 it compares their values with torch's and transformers'. The interpreter
runs one program after another, and its bfloat16 is wrong. Otherwise it compiles each launch for an
H100, and runs none.
"""

import os
from array import array
from functools import partial
from itertools import chain
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from rollmesh.models.causal_lm import CausalLM
from rollmesh_rollout.engines.torch.cuda import kernel, llama, probes
from rollmesh_rollout.engines.torch.cuda.passes import KernelPasses, Layout, tiles_of
from rollmesh_rollout.engines.torch.kv_cache import Batch, KVCache, PackedRow
from rollmesh_rollout.engines.torch.weights import EngineWeights

# Each row's length, and how many of its tokens are new.
ROWS = [(530, 1), (1, 1), (200, 131), (0, 0), (3, 3)]
# The least that a GPU since Ampere gives a program.
SHARED_BYTES = 99 * 1024


def launch(dtype, heads, key_heads, key_size, value_size, window, has_sinks=False):
    """The kernel's output and torch's. The slots that no row has hold NaN."""
    lengths, counts = map(list, zip(*ROWS, strict=True))
    slots = (1 + torch.randperm(1000)[: sum(lengths)]).split(lengths)
    table = torch.nn.utils.rnn.pad_sequence(slots, batch_first=True).int()
    positions = torch.cat([torch.arange(length - count, length) for length, count in ROWS])
    lines = torch.from_numpy(np.arange(len(ROWS)).repeat(counts))
    batch = Batch([PackedRow(array("q"), length) for length in lengths], counts, None)
    layout = Layout(table, lines, positions, batch.decoding, tiles_of(batch, table.device))
    query = torch.randn(len(lines), heads, key_size).to(dtype)
    keys, values = (
        torch.full((1001, key_heads, size), torch.nan) for size in (key_size, value_size)
    )
    for stored in (keys, values):
        stored[torch.cat(slots)] = torch.randn(sum(lengths), *stored.shape[1:]).to(dtype).float()

    sinks = (3 * torch.randn(heads)).to(dtype) if has_sinks else None
    expected = []
    for its, queries, places in zip(
        slots, query.split(counts), positions.split(counts), strict=True
    ):
        if len(its):
            distances = places[:, None] - torch.arange(len(its))
            mask = (distances >= 0) & (distances < (window or 1000))
            inputs = (x.transpose(0, 1) for x in (queries.float(), keys[its], values[its]))
            if has_sinks:
                # A last key of zeros, with no value, whose score is in the mask.
                inputs = [pad(x, (0, 0, 0, int(index > 0))) for index, x in enumerate(inputs)]
                scores = sinks.float()[:, None, None].expand(-1, len(mask), 1)
                mask = torch.cat([mask.log().expand(heads, -1, -1), scores], dim=-1)
            output = scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)
            expected.append(output.transpose(0, 1))
    output = kernel.attend(layout, query, keys.to(dtype), values.to(dtype), 0.3, window, sinks)
    return output.float(), torch.cat(expected)


def run_layers(kind, dtype, **sizes):
    """The fused layers' hidden states for a prefill and a decode step, and transformers'."""
    config = AutoConfig.for_model(kind, num_hidden_layers=2, vocab_size=64, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm" in name), 0.2)
    ids = torch.tensor([5, 9, 3, 60, 7])
    expected = model.model(ids[None]).last_hidden_state[0]
    causal_lm = CausalLM(model)
    forward = partial(llama.forward, EngineWeights(causal_lm).products)
    if os.environ.get("TRITON_INTERPRET"):
        probed = (probes._layer_pairs(causal_lm, *forward.args, last=x) for x in (False, True))
        assert probes._obstacle(lambda: chain(*probed), 1e-4) is None
    passes, cache = KernelPasses(causal_lm, kernel.attend, forward), KVCache(9)
    row, found = PackedRow(array("q", [8, 2, 5, 1, 3]), 0), []
    for places in (np.arange(4), np.arange(4, 5)):
        inputs = np.stack([ids.numpy()[places], places, np.array(row.slots)[places], places])
        found.append(passes.run(cache, Batch([row], [len(places)], inputs), None)[0])
    return torch.cat(found), expected


def interpret():
    # No size is a power of two.
    sizes = {"hidden_size": 36, "intermediate_size": 1100, "head_dim": 24}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2}
    for kind, extra in [("qwen3", {}), ("qwen2", {}), ("mistral", {"sliding_window": 3})]:
        found = run_layers(kind, torch.float32, **sizes, **extra)
        torch.testing.assert_close(*found, rtol=0, atol=1e-4)
        print("equal:", kind)
    kernel._SPLITS_IN_ALL = 0
    for tolerance, *case in [
        (1e-5, torch.float32, 6, 2, 24, 8, None, True),
        (5e-3, torch.float16, 1, 1, 16, 16, 70),
        (1e-5, torch.float32, 2, 1, 96, 96, 300),
    ]:
        torch.testing.assert_close(*launch(*case), rtol=0, atol=tolerance)
        print("equal:", *case)


def compile_for_an_h100():
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def only_compile(function, *args, **options):
        compiled = run(function, *args, **options | {"warmup": True})
        assert compiled.metadata.shared <= SHARED_BYTES
        print("compiled:", compiled.name, len(compiled.asm["cubin"]), compiled.metadata.shared)

    triton.JITFunction.run = only_compile
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 8}
    run_layers("qwen3", torch.bfloat16, **sizes)
    # The heads of Qwen3-8B.
    launch(torch.bfloat16, 32, 8, 128, 128, None)
    # Those of GPT-OSS.
    launch(torch.bfloat16, 64, 8, 64, 64, 128, True)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    interpret() if os.environ.get("TRITON_INTERPRET") else compile_for_an_h100()
