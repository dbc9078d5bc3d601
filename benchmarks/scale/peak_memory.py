"""The peak memory of one FSDP2 rank that trains Qwen3-8B, without a GPU, weights or other ranks.

    python -m benchmarks.scale.peak_memory RANKS TOKENS SAMPLES [--recompute] [--layers N]

One micro-batch of SAMPLES samples of TOKENS tokens goes through transformers' model with rollmesh's
attention for a GPU (without FlexAttention) and its logits, sharded as rollmesh shards it. Tensors
are fake, and so is the process group.

Limits: it counts tensors, not the allocator's waste, the CUDA context or NCCL's buffers, which add
several GB. The fake tensors are the CPU's, so autocast follows the CPU's rules. Code that reads a
tensor's values cannot run, so rollmesh's probes, sampling masks and loss are left out.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.scale.attention_bytes import PROMPT
from rollmesh.models.attention.cuda import CudaTreeAttention
from rollmesh.models.attention.tree import register
from rollmesh.models.lm_head import LinearHead
from rollmesh_trainer.algorithms.logprobs import compute_logprobs
from rollmesh_trainer.backends.frozen_model import HiddenStates
from rollmesh_trainer.batching.micro_batch import MicroBatch
from rollmesh_trainer.batching.sequence import TrainSequence

QWEN3_8B = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


class Root(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return work()


def micro_batch(length: int, samples: int) -> MicroBatch:
    sequences, completion = [], np.arange(PROMPT, length)
    for index in range(samples):
        tokens = np.where(np.arange(length) < PROMPT, 0, index + 1)
        logprobs = np.zeros(len(completion), np.float32)
        sequences.append(
            TrainSequence(tokens, completion - 1, tokens[completion], logprobs, None, None, 1.0)
        )
    return MicroBatch(sequences)


def peak_bytes(args: argparse.Namespace) -> tuple[int, int]:
    """What is held between steps, and the peak."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.ranks)
    mesh = dist.init_device_mesh("cpu", (args.ranks,))
    batch = micro_batch(args.tokens, args.samples)
    attend = CudaTreeAttention(batch.tree, torch.device("cpu"))
    register()
    config = Qwen3Config(**QWEN3_8B, num_hidden_layers=args.layers)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="rollmesh").eval()

    def loss() -> torch.Tensor:
        ids, places = (torch.from_numpy(x)[None] for x in (batch.tree.tokens, batch.tree.positions))
        output = model.model(ids, position_ids=places, use_cache=False, rollmesh_attention=attend)
        states = HiddenStates(output.last_hidden_state[0], LinearHead(model.lm_head.weight, None))
        return compute_logprobs(batch, states, {}).logprobs.sum()

    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, meta in module._parameters.items():
                if meta is not None:
                    module._parameters[name] = torch.nn.Parameter(torch.empty(meta.shape))
            module._buffers.update({n: torch.empty(b.shape) for n, b in module._buffers.items()})
        root, precision = Root(model), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, root):
            fully_shard(module, mesh=mesh, mp_policy=precision)
        for layer in model.model.layers if args.recompute else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        for parameter in root.parameters():
            parameter.grad = torch.zeros_like(parameter)
        # Weights, gradients and AdamW's two moments.
        held = 4 * sum(parameter.to_local().nbytes for parameter in root.parameters())
        with (tracker := MemTracker()):
            # Its hooks on modules are for a breakdown, which FSDP's root would confuse.
            tracker._mod_tracker.clear_user_hooks()
            with torch.autocast("cpu", torch.bfloat16):
                total = root(loss)
            total.backward()
    return held, held + tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("ranks", "tokens", "samples"):
        parser.add_argument(name, type=int)
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--layers", type=int, default=36)
    held, peak = peak_bytes(parser.parse_args())
    print(f"{held / 2**30:.1f} GiB between steps, {peak / 2**30:.1f} GiB at the peak")
