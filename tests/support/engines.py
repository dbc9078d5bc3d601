"""The engines, driven from the test's own process."""

import asyncio
import random
import traceback
from contextlib import asynccontextmanager
from types import SimpleNamespace

import torch

from benchmarks.common.versions import as_version
from rollmesh.config.resolve import ResolvedWeights
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.model_input import ModelInput
from rollmesh.generation.sampling_mask import Supports
from rollmesh.generation.settings import Sampling
from rollmesh.models.causal_lm import CausalLM
from rollmesh.models.loading import load_model, pick_device
from rollmesh.models.tensors import describe, shapes_of
from rollmesh.utils.aio import cancel
from rollmesh.v1 import WeightsId
from rollmesh.weights.manifest import manifest_digest, tensor_digest
from rollmesh_rollout.engines import load_engine
from rollmesh_rollout.engines.torch.cuda.passes import KernelPasses
from rollmesh_rollout.engines.torch.engine import TorchEngine
from rollmesh_rollout.sample_builder import SampleBuilder
from rollmesh_trainer.checkpoint.shards import TensorShard, as_matrix
from rollmesh_trainer.weight_sync.checksum import add_checksums
from tests.support.tools import server_settings

WEIGHTS = ResolvedWeights(bucket_bytes=2**30, scratch_path=None)


def load_causal_lm(folder, dtype=torch.float32):
    return CausalLM(load_model(str(folder), dtype, pick_device(None)))


def sampling(**changes):
    return Sampling(**{"max_new_tokens": 12, "group_size": 1, "temperature": 1.0} | changes)


def supports_of(sample):
    supports = Supports.from_proto(sample.supports)
    bounds = zip(supports.offsets[:-1], supports.offsets[1:], strict=True)
    return [supports.ids[start:end].tolist() for start, end in bounds]


def greedy_reference(model, prompt, max_new_tokens, **options):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, **options
    )
    return output[0, len(prompt) :].tolist()


def assert_is_broadcast_as(weights, result):
    """Ranks gave the bytes and the checksums of these whole float32 tensors."""
    flat = torch.cat([tensor.detach().flatten() for _, tensor in sorted(weights.items())])
    assert result["broadcast"] == tensor_digest(flat.view(torch.uint8).numpy().data)
    manifest = describe(shapes_of(weights), torch.float32)
    shards = [TensorShard(name, 0, 0, as_matrix(tensor)) for name, tensor in weights.items()]
    alone = SimpleNamespace(device=flat.device, gather_json=lambda value: [value])
    add_checksums(manifest, shards, alone, torch.float32)
    assert result["checksums"] == manifest_digest(manifest)


def random_prompts(count, longest=30):
    rng = random.Random(0)
    return [[7, 8, *rng.choices(range(256), k=rng.randint(1, longest))] for _ in range(count)]


class Rig:
    """An engine, with short ways to call it."""

    def __init__(self, engine, tokenizer, causal_lm=None):
        self.engine = engine
        self.tokenizer = tokenizer
        self.causal_lm = causal_lm

    def stream(self, prompt, *args, **options):
        given = prompt if isinstance(prompt, ModelInput) else ModelInput(prompt)
        return self.engine.generate(given, *args, **options)

    async def generate(self, prompt, settings, seed=0, record=False, experts_from=None):
        seeds = [1000 * seed + index for index in range(settings.group_size)]
        builders = [SampleBuilder(self.tokenizer) for _ in seeds]
        async for chunks in self.stream(prompt, seeds, settings, record, experts_from):
            for chunk in chunks:
                builders[chunk.sample].extend(chunk)
        return [builder.to_sample(settings.temperature) for builder in builders]

    async def load(self, model, version):
        manifest, buffer = as_version(model, WEIGHTS)
        weights = WeightsId(version=version, digest=manifest_digest(manifest))
        await self.engine.load_weights(weights, manifest, buffer)

    def parameter(self, name):
        if name in self.causal_lm.parameters:
            return self.causal_lm.parameters[name]
        load = self.engine._engine_weights._loaders[name][0]
        fused, (index,) = load.func.__self__, load.args
        slices = [fused._weight] if torch.is_tensor(fused._weight) else fused._weight._slices
        return torch.cat([row_slice.to_dense() for row_slice in slices]).split(fused._widths)[index]

    def watch_passes(self, on_pass):
        """Calls `on_pass` with the number of tokens in each forward pass."""
        passes = vars(self.engine._scheduler._runner).get("_passes")
        if not isinstance(passes, KernelPasses):
            self.watch_python(on_pass)
            return
        run = passes.run

        def watched(cache, batch, *rest):
            on_pass(sum(batch.counts))
            return run(cache, batch, *rest)

        passes.run = watched

    def take_single_steps(self):
        """For a test that counts passes, among which a GPU's would be some that it takes back."""
        self.engine._scheduler._most_steps = 1

    def watch_python(self, on_pass):
        """`watch_passes` for the passes that run the model's code, as a graph's replay does not."""
        embedding = self.causal_lm.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: on_pass(inputs[0].numel()))


@asynccontextmanager
async def running(rig):
    """If the engine fails for good, so does the test, and not by its timeout."""
    task = asyncio.create_task(rig.engine.run())
    task.add_done_callback(lambda _: task.cancelled() or cancel_the_others(task))
    try:
        yield rig
    finally:
        await cancel(task)


def cancel_the_others(failed):
    traceback.print_exception(failed.exception())
    for task in asyncio.all_tasks():
        task.cancel()


def running_engine(folder, max_samples=256, dtype=torch.float32, **options):
    causal_lm, tokenizer = load_causal_lm(folder, dtype), Tokenizer(str(folder))
    engine = TorchEngine(causal_lm, tokenizer, max_samples, **options)
    return running(Rig(engine, tokenizer, causal_lm))


def running_server(engine, job, *assignments):
    config = job.load(*server_settings(engine), *assignments)
    tokenizer = Tokenizer(config.model.source)
    return running(Rig(load_engine(config, tokenizer, 0), tokenizer))
