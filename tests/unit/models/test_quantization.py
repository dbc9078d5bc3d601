"""Quantized and non-causal models are refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollmesh.errors import InputError
from rollmesh.models.loading import load_model
from rollmesh_trainer.checkpoint.storage import ShardFiles
from rollmesh_trainer.preflight.parallelism import check_layout
from tests.support.models import CONFIGS, copy_of
from tests.support.training import preflight

CPU = torch.device("cpu")
WEIGHT = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("config", "dtype", "more", "words"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, torch.float32, None, "its config"),
        ({"quantization": {"bits": 4}}, torch.float32, None, "its config"),
        ({}, torch.float8_e4m3fn, None, "F8_E4M3"),
        ({}, torch.float8_e5m2, None, "F8_E5M2"),
        ({}, torch.int8, None, "I8"),
        ({}, torch.bfloat16, f"{WEIGHT}_scale_inv", "weight_scale_inv"),
        ({}, torch.bfloat16, f"{WEIGHT}_scale", "weight_scale"),
        ({}, torch.float16, WEIGHT.replace("weight", "qweight"), "qweight"),
    ],
)
def test_a_quantized_checkpoint_is_refused_by_check_and_by_the_loaders(
    job, tiny, config, dtype, more, words
):
    folder = copy_of(tiny.folder("llama"), job.folder / "quantized", **config)
    tensors = load_file(folder / "model.safetensors")
    tensors[WEIGHT] = tensors[WEIGHT].to(dtype)
    if more:
        tensors[more] = torch.ones(1, dtype=torch.int32 if "qweight" in more else torch.float32)
    save_file(tensors, folder / "model.safetensors")
    attempts = [
        ("model", lambda: preflight(job, folder)),
        ("teacher", lambda: preflight(job, tiny.folder("llama"), f"teacher.name={folder}")),
        ("model", lambda: load_model(str(folder), torch.float32, CPU)),
    ]
    if not config:
        attempts.append(("model", lambda: ShardFiles.of_model(str(folder), None, {})))
    for key, attempt in attempts:
        with pytest.raises(InputError, match=f"^{key}.name: .* is quantized .*{words}"):
            attempt()


def test_integer_buffers_and_a_quantized_file_beside_the_weights_are_no_obstacle(job, tiny):
    folder = copy_of(tiny.folder("gpt2"), job.folder / "old", quantization_config=None)
    mask = {"transformer.h.0.attn.bias": torch.ones(4, 4, dtype=torch.uint8)}
    save_file(load_file(folder / "model.safetensors") | mask, folder / "model.safetensors")
    save_file({WEIGHT: torch.ones(1, dtype=torch.int8)}, folder / "model.int8.safetensors")
    preflight(job, folder)
    assert load_model(str(folder), torch.float32, CPU).config.model_type == "gpt2"


def test_a_model_that_attends_both_ways_is_refused(job):
    model = CONFIGS["llama"]()
    model.update({"is_causal": False})
    with pytest.raises(InputError, match="is_causal"):
        check_layout(job.load(), model)
