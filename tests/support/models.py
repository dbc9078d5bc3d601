"""Tiny random models with a byte-level tokenizer."""

from types import SimpleNamespace

import torch
import transformers as tf

from benchmarks.common.tiny_model import (
    BOS,
    COMMON,
    CONTEXT,
    DECODER,
    END,
    TAG,
    TEMPLATE,
    TOKENIZER_SIZE,
    VOCABULARY,
    llama,
    make_tokenizer,
    save_random_model,
)

__all__ = ["BOS", "END", "TAG", "TEMPLATE", "TOKENIZER_SIZE", "make_tokenizer"]

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ROPE_SWITCH = 16
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
CONFIGS = {
    "llama": llama,
    "qwen3": lambda: tf.Qwen3Config(**DECODER, head_dim=16, attention_dropout=0.5),
    "gpt2": lambda: tf.GPT2Config(**COMMON, n_embd=32, n_layer=2, n_head=4, n_positions=CONTEXT),
    "sliding": lambda: tf.MistralConfig(**DECODER, sliding_window=7),
    "moe": lambda: tf.MixtralConfig(**DECODER, num_local_experts=4, sliding_window=None),
    # Its vocabulary does not split in two.
    "qwen2": lambda: tf.Qwen2Config(**DECODER | {"vocab_size": VOCABULARY + 1}),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(
        **DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24
    ),
    # Its routers are linear layers that stay in float32.
    "hunyuan": lambda: tf.HunYuanMoEV1Config(**DECODER, head_dim=8, num_experts=2, moe_topk=2),
    "llama3": lambda: tf.LlamaConfig(**DECODER, rope_parameters=_LLAMA3_ROPE),
    # With noise that training must leave off, and keys of other families that it must ignore.
    "cluttered": lambda: tf.MixtralConfig(
        **DECODER | {"pad_token_id": END - VOCABULARY},
        num_local_experts=4,
        attention_dropout=0.5,
        router_jitter_noise=0.5,
        sliding_window=7,
        layer_types=["full_attention"] * 2,
        norm_topk_prob=False,
        attention_bias=True,
    ),
    "longrope": lambda: tf.Phi3Config(
        **DECODER, original_max_position_embeddings=ROPE_SWITCH, rope_parameters=dict(_LONGROPE)
    ),
    # These cannot share a row: a recurrence, attention of its own, and scaled logits.
    "mamba": lambda: tf.MambaConfig(**COMMON, hidden_size=32, num_hidden_layers=2, state_size=4),
    "bloom": lambda: tf.BloomConfig(**COMMON, hidden_size=32, n_layer=2, n_head=4),
    "granite": lambda: tf.GraniteConfig(**DECODER, logits_scaling=2.0),
}
PACKED = ["llama", "qwen3", "gpt2", "sliding", "moe"]
UNPACKED = ["mamba", "bloom", "granite"]


class TinyModels:
    def __init__(self, root):
        self._root = root

    def folder(self, kind, seed=0):
        folder = self._root / f"{kind}-{seed}"
        if not folder.exists():
            save_random_model(CONFIGS[kind](), folder, seed)
        return folder

    def reference(self, kind, seed=0):
        """The model under plain transformers."""
        return tf.AutoModelForCausalLM.from_pretrained(self.folder(kind, seed)).eval()


@torch.no_grad()
def reference_logits(model, prompt, answer):
    """The logits from which each token of the answer was drawn."""
    ids = torch.tensor([[*prompt, *answer]])
    return model(ids).logits[0, len(prompt) - 1 : -1]


def token_by_token(model):
    """The same model, whose logits at each place come from a pass that ends there."""
    whole = model.forward

    def forward(input_ids, **_):
        ends = range(1, input_ids.shape[1] + 1)
        logits = [whole(input_ids[:, :end], use_cache=False).logits[:, -1] for end in ends]
        return SimpleNamespace(logits=torch.stack(logits, dim=1))

    model.forward = forward
    return model
