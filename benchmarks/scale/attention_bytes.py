"""Bytes that one layer of rollmesh's attention keeps for its backward pass, on its CUDA branch.

    python -m benchmarks.scale.attention_bytes [--real]

The shapes are Qwen3-8B's, in bfloat16. The tensors are fake, so nothing is computed; `--real`
computes the two smallest sizes instead.

Limits: the kernel is the CPU's fused one. CUDA's fused kernels keep the same tensors (queries,
keys, values, mask, output and log-sums). Memory that a kernel takes in passing is not counted.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention

from rollmesh.models.attention.tree import TreeAttention
from rollmesh.models.prefix_tree import PrefixTree

HEADS, KEY_HEADS, SIZE, LAYERS, PROMPT = 32, 8, 128, 36, 200


class SaysCuda(str):
    """`Tensor.to` reads it as "cpu", and the code under test as a CUDA device."""

    type = "cuda"


def saved_bytes(work: Callable[[], object]) -> int:
    """Each storage counts once, however many views of it are saved."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        storages[storage._cdata] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    return sum(storage.nbytes() for storage in storages.values())


def measure(length: int, samples: int, *, is_real: bool) -> tuple[int, int]:
    """For samples of `length` tokens behind one prompt: the tree's bytes, and plain attention's."""
    tails = [np.full(length - PROMPT, 1 + index) for index in range(samples)]
    tree = PrefixTree.of([np.concatenate([np.zeros(PROMPT, np.int64), tail]) for tail in tails])

    def inputs(rows: int, tokens: int) -> list[torch.Tensor]:
        # Outside the mode, fake tensors stay fake, and the tree's plan is computed for real.
        with nullcontext() if is_real else FakeTensorMode(allow_non_fake_inputs=True):
            return [
                torch.zeros(rows, heads, tokens, SIZE, dtype=torch.bfloat16, requires_grad=True)
                for heads in (HEADS, KEY_HEADS, KEY_HEADS)
            ]

    attend, packed = TreeAttention(tree, SaysCuda("cpu")), inputs(1, len(tree))
    apart = inputs(samples, length)
    return (
        saved_bytes(lambda: attend(*packed, SIZE**-0.5, None)),
        saved_bytes(lambda: scaled_dot_product_attention(*apart, is_causal=True, enable_gqa=True)),
    )


if __name__ == "__main__":
    is_real = "--real" in sys.argv
    cases = [(1024, 1), (1024, 2), (4096, 1), (4096, 2), (4096, 4), (8192, 1), (8192, 2)]
    cases += [(16384, 2), (32768, 1), (32768, 2)]
    print(f"tokens x samples | rollmesh MB | causal MB | ratio | rollmesh GB in {LAYERS} layers")
    for length, samples in cases[:2] if is_real else cases:
        ours, plain = measure(length, samples, is_real=is_real)
        sizes = f"{ours / 1e6:.0f} | {plain / 1e6:.0f} | {ours / plain:.1f}"
        print(f"{length} x {samples} | {sizes} | {ours * LAYERS / 1e9:.1f}")
