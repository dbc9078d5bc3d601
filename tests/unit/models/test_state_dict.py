"""The state-dict adapter, against the files that transformers itself writes."""

import pytest
import torch
from safetensors.torch import load_file

from rollmesh.models.loading import empty_model
from rollmesh.models.state_dict import StateDictAdapter, StoredPart


@pytest.mark.parametrize("kind", ["llama", "moe", "qwen3_moe"])
def test_a_models_parameters_become_the_tensors_of_its_files(tiny, kind):
    adapter, stored = StateDictAdapter(empty_model(str(tiny.folder(kind)))), {}
    for name, parameter in tiny.reference(kind).named_parameters():
        stored |= adapter.to_stored(name, parameter)

    expected = load_file(tiny.folder(kind) / "model.safetensors")
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)


def test_a_tensor_is_found_in_the_files_of_the_model_without_its_head(tiny):
    adapter, part = (
        StateDictAdapter(tiny.reference("llama")),
        StoredPart("model.norm.weight", (32,)),
    )
    assert adapter.find(part, {"norm.weight", "model.norm.weight"}) == "model.norm.weight"
    assert adapter.find(part, {"norm.weight"}) == "norm.weight"
    assert adapter.find(part, {"lm_head.weight"}) is None
