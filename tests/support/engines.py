"""The torch engine in the test's own process."""

import asyncio
from contextlib import asynccontextmanager

import torch

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.settings import Sampling
from rollmesh.generation.supports import Supports
from rollmesh.policy.loading import load_model
from rollmesh.policy.policy import Policy
from rollmesh.tasks import cancel
from rollmesh_rollout.drafts import Draft
from rollmesh_rollout.torch_engine.engine import TorchEngine


def load_policy(folder, dtype=torch.float32):
    return Policy(load_model(str(folder), dtype, torch.device("cpu")))


def sampling(**changes):
    return Sampling(**{"max_new_tokens": 12, "group_size": 1, "temperature": 1.0} | changes)


def supports_of(sample):
    supports = Supports.from_proto(sample.supports)
    bounds = zip(supports.offsets[:-1], supports.offsets[1:], strict=True)
    return [supports.ids[start:end].tolist() for start, end in bounds]


class Rig:
    def __init__(self, folder, max_samples, dtype):
        self.policy = load_policy(folder, dtype)
        self.tokenizer = Tokenizer(str(folder))
        self.engine = TorchEngine(self.policy, self.tokenizer, max_samples)

    async def generate(self, prompt, settings, seed=0, record=False):
        seeds = [1000 * seed + index for index in range(settings.group_size)]
        drafts = [Draft(self.tokenizer) for _ in seeds]
        async for chunks in self.engine.generate(prompt, seeds, settings, record):
            for chunk in chunks:
                drafts[chunk.sample].extend(chunk)
        return [draft.to_sample(settings.temperature) for draft in drafts]

    def watch_passes(self, on_pass):
        """Calls `on_pass` with the number of tokens in each forward pass."""
        embedding = self.policy.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: on_pass(inputs[0].numel()))


@asynccontextmanager
async def running_engine(folder, max_samples=256, dtype=torch.float32):
    rig = Rig(folder, max_samples, dtype)
    task = asyncio.create_task(rig.engine.run())
    try:
        yield rig
    finally:
        await cancel(task)
