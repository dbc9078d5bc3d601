"""A model's context length, under each kind of RoPE scaling."""

import json

import pytest
import transformers as tf

from rollmesh.data.context_length import context_length

YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("model_type", "declared", "scaling", "expected"),
    [
        ("qwen2", 32768, None, 32768),
        # The two spellings of Qwen's model cards.
        ("qwen2", 32768, YARN | {"type": "yarn"}, 131072),
        ("qwen3", 40960, YARN | {"rope_type": "yarn"}, 131072),
        ("qwen3", 40960, {"rope_type": "yarn", "factor": 2.0}, 81920),
        ("llama", 4096, {"type": "linear", "factor": 4.0}, 16384),
        ("llama", 4096, {"type": "dynamic", "factor": 4.0}, 4096),
        # These declare the scaled length.
        ("qwen3", 131072, YARN | {"rope_type": "yarn"}, 131072),
        ("llama", 131072, LLAMA3 | {"original_max_position_embeddings": 8192}, 131072),
        ("gemma3_text", 131072, {"rope_type": "linear", "factor": 8.0}, 131072),
    ],
)
def test_rope_scaling_lengthens_the_context_once(tmp_path, model_type, declared, scaling, expected):
    keys = {"model_type": model_type, "max_position_embeddings": declared, "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert context_length(tf.AutoConfig.from_pretrained(tmp_path)) == expected
