"""Parameters that are published and exported, but neither trained nor checkpointed."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.optimizers import freezing
from tests.support.training import naive_loss, naive_terms, sampled_groups, take_step, trainer

pytestmark = pytest.mark.gpu

# The first two leave the first layer's attention with no input that has a gradient.
FROZEN = {
    "model.embed_tokens.weight",
    "model.layers.0.input_layernorm.weight",
    "model.layers.1.mlp.up_proj.weight",
}


async def test_a_frozen_parameter_is_only_published_and_exported(job, tiny, tmp_path):
    folder, model = tiny.folder("llama"), tiny.reference("llama")
    config = job.load("optimizer.weight_decay=0.5", "optimizer.max_grad_norm=1e6")
    groups = (await sampled_groups(folder, length=6))[:2]
    with freezing(FROZEN):
        backend, worker_group = trainer(folder, config)
        resumed, resumed_group = trainer(folder, config)
    take_step(worker_group, config, groups, 0.01)

    naive_loss(naive_terms(model, groups)).backward()
    for name, start in model.named_parameters():
        parameter = backend.parameters[name]
        if name in FROZEN:
            assert parameter.grad is None and torch.equal(parameter.cpu(), start)
        else:
            torch.testing.assert_close(parameter.grad.cpu(), start.grad, rtol=0, atol=1e-4)
            assert not torch.equal(parameter.cpu(), start)

    worker_group.save_checkpoint(tmp_path)
    files = list(tmp_path.glob("*.safetensors"))
    assert len(files) == 3
    for file in files:
        assert {key.split("/")[0] for key in load_file(file)} == backend.parameters.keys() - FROZEN
    resumed_group.load_checkpoint(tmp_path)
    for each in (worker_group, resumed_group):
        take_step(each, config, groups, 0.01)
    for name, parameter in backend.parameters.items():
        assert torch.equal(resumed.parameters[name], parameter), name

    assert {info.name for info in worker_group.manifest().tensors} == backend.parameters.keys()
    worker_group.export(tmp_path / "final")
    assert load_file(tmp_path / "final/model.safetensors").keys() == backend.parameters.keys()
