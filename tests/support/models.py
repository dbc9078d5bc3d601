"""Tiny random models with a byte-level tokenizer."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, END, TAG = 256, 257, 258
TOKENIZER_SIZE = 259
# Wider than the tokenizer, as many real output layers are.
VOCABULARY = 288
CONTEXT = 512
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ mark | default(':') }}{% endif %}"
)

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": None}
_DECODER = _COMMON | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**_DECODER, tie_word_embeddings=True),
    "qwen3": lambda: tf.Qwen3Config(**_DECODER, head_dim=16),
    "gpt2": lambda: tf.GPT2Config(**_COMMON, n_embd=32, n_layer=2, n_head=4, n_positions=CONTEXT),
    "sliding": lambda: tf.MistralConfig(**_DECODER, sliding_window=7),
    "moe": lambda: tf.MixtralConfig(**_DECODER, num_local_experts=4, sliding_window=None),
    # Its vocabulary does not split in two.
    "qwen2": lambda: tf.Qwen2Config(**_DECODER | {"vocab_size": VOCABULARY + 1}),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(
        **_DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24
    ),
    "llama3": lambda: tf.LlamaConfig(**_DECODER, rope_parameters=_LLAMA3_ROPE),
    # These cannot share a row: a recurrence, attention of its own, and scaled logits.
    "mamba": lambda: tf.MambaConfig(**_COMMON, hidden_size=32, num_hidden_layers=2, state_size=4),
    "bloom": lambda: tf.BloomConfig(**_COMMON, hidden_size=32, n_layer=2, n_head=4),
    "granite": lambda: tf.GraniteConfig(**_DECODER, logits_scaling=2.0),
}
PACKED = ["llama", "qwen3", "gpt2", "sliding", "moe"]
UNPACKED = ["mamba", "bloom", "granite"]


def make_tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<bos>", "<end>", "<tag>"])
    core.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<end>", chat_template=template
    )


class TinyModels:
    def __init__(self, root):
        self._root = root

    def folder(self, kind, seed=0):
        folder = self._root / f"{kind}-{seed}"
        if not folder.exists():
            torch.manual_seed(seed)
            model = tf.AutoModelForCausalLM.from_config(CONFIGS[kind]())
            # Default norms are all ones and default weights tiny, which would hide mistakes.
            for parameter in model.parameters():
                parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
            model.save_pretrained(folder)
            make_tokenizer().save_pretrained(folder)
        return folder

    def reference(self, kind, seed=0):
        """The model under plain transformers."""
        return tf.AutoModelForCausalLM.from_pretrained(self.folder(kind, seed)).eval()


@torch.no_grad()
def reference_logits(model, prompt, answer):
    """The logits from which each token of the answer was drawn."""
    ids = torch.tensor([[*prompt, *answer]])
    return model(ids).logits[0, len(prompt) - 1 : -1]
