"""A tiny random model with a byte-level tokenizer. The tests use it too."""

from pathlib import Path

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

# As in many published models, the token that ends a turn is also the padding.
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": END}
DECODER = COMMON | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}


def llama() -> tf.LlamaConfig:
    return tf.LlamaConfig(**DECODER, tie_word_embeddings=True)


def make_tokenizer(template: str | None = TEMPLATE) -> tf.PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<bos>", "<end>", "<tag>"])
    core.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<end>", chat_template=template
    )


def save_random_model(config: tf.PreTrainedConfig, folder: Path, seed: int = 0) -> None:
    torch.manual_seed(seed)
    # transformers would zero the padding's embedding, which a published model has trained.
    padding, config.pad_token_id = config.pad_token_id, None
    model = tf.AutoModelForCausalLM.from_config(config)
    model.config.pad_token_id = padding
    # Default norms are all ones and default weights tiny, which would hide mistakes.
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
