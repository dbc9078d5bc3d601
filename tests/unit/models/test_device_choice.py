"""The device and the dtype that a process picks."""

import pytest
import torch

from rollmesh.errors import InputError
from rollmesh.models.loading import compute_dtype, pick_device


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"avx2": True, "avx512_f": True}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
    ],
)
def test_auto_is_bfloat16_only_where_the_processor_has_it(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert compute_dtype("auto", torch.device("cpu")) == expected
    assert compute_dtype("float32", torch.device("cpu")) == torch.float32


def test_a_gpu_that_is_not_there_is_refused_and_an_empty_list_means_the_cpu():
    assert pick_device(()) == torch.device("cpu")
    with pytest.raises(InputError, match="torch finds"):
        pick_device((torch.cuda.device_count(),))
