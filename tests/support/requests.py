"""Generate requests, and the errors that refuse them."""

from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from rollmesh.v1 import GenerateRequest


def request(**changes):
    """An evaluation request. A change names a field as `section__field`, and None removes it."""
    fields = {
        "purpose": "PURPOSE_EVAL",
        "prompt": {"text": "Two plus two is"},
        "label_json": '"four"',
        "group_size": 4,
        "sampling": {"temperature": 0.7, "top_k": 20, "max_new_tokens": 8},
        "mask": {"mode": "MASK_MODE_RECORD"},
        "reward": {"function": "rewards.py:low_ids", "mode": "REWARD_MODE_PER_SAMPLE"},
    }
    for name, value in changes.items():
        section, _, field = name.rpartition("__")
        (fields[section] if section else fields)[field] = value
    return ParseDict(fields, GenerateRequest())


def training_request(run_id, token_id, **changes):
    training = {"purpose": "PURPOSE_TRAIN", "run_id": run_id, "capacity_token": token_id}
    return request(**training | changes)


@contextmanager
def refused(code, words):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    assert words in caught.value.details()
