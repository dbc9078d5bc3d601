"""The layers of Llama and its close kin, in fewer operations than transformers takes.

The linear layers that read one input form a *fused linear*. The engine and the trainer each
bring their own kind, and the rest of the arithmetic is the same for both.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Linear
from torch.nn.functional import silu

from rollmesh.models.attention.tree import Attention
from rollmesh.models.cpu.norm import rms_norm

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class FusedLinear(Protocol):
    """Linear layers that read the same input."""

    def __call__(self, make_input: Callable[..., Tensor], *inputs: Tensor) -> Sequence[Tensor]:
        """Each linear layer's output for `make_input(*inputs)`, in the compute dtype.

        `make_input` is cheap, so a backward pass may repeat it rather than keep its result.
        """


MakeFusedLinear = Callable[[list[Linear]], FusedLinear]


def has_fused_form(model: Any) -> bool:
    """Whether `FusedLlama` knows this model's layers."""
    if model.config.model_type not in _MODEL_TYPES or model.config.hidden_act != "silu":
        return False
    # A fused linear reads only weights and biases, and would miss what a quantized layer adds.
    layers = [module for name, module in model.named_modules() if name.endswith("_proj")]
    return all(type(layer) is Linear for layer in (*layers, model.get_output_embeddings()))


class FusedLlama:
    """A model's layers up to the LM head. The residual stream and the norms are in float32."""

    def __init__(
        self, model: Any, windows: Sequence[int | None], dtype: torch.dtype, make: MakeFusedLinear
    ) -> None:
        self._base = model.base_model
        self._dtype = dtype
        self.windows = windows
        self.layers: list[Callable[..., Tensor]] = [
            _Layer(layer, model.config, window, make)
            for layer, window in zip(self._base.layers, windows, strict=True)
        ]

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attention) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            hidden = self._base.embed_tokens(tokens).float()
            cos, sin = (t[0, :, None] for t in self._base.rotary_emb(hidden, positions[None]))
            sin[..., : sin.shape[-1] // 2].neg_()
            cos, sin = cos.to(self._dtype), sin.to(self._dtype)
            for layer in self.layers:
                hidden = layer(hidden, cos, sin, attend)
            norm = self._base.norm
            return rms_norm(hidden, norm.weight, norm.variance_epsilon).to(norm.weight.dtype)


class _Layer:
    def __init__(self, layer: Any, config: Any, window: int | None, make: MakeFusedLinear) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._epsilon, self._window = config.rms_norm_eps, window
        self._head_size, self._scale = attention.head_dim, attention.scaling
        self._attention_norm = layer.input_layernorm.weight
        self._mlp_norm = layer.post_attention_layernorm.weight
        self._qk_norms = None
        if config.model_type == "qwen3":
            self._qk_norms = attention.q_norm.weight, attention.k_norm.weight
        self._qkv_proj = make([attention.q_proj, attention.k_proj, attention.v_proj])
        self._o_proj = make([attention.o_proj])
        self._gate_up_proj = make([mlp.gate_proj, mlp.up_proj])
        self._down_proj = make([mlp.down_proj])

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attention) -> Tensor:
        query, key, value = (
            part.view(len(hidden), -1, self._head_size)
            for part in self._qkv_proj(self._normed, hidden, self._attention_norm)
        )
        if self._qk_norms:
            query = self._normed(query.float(), self._qk_norms[0]).to(value.dtype)
            key = self._normed(key.float(), self._qk_norms[1]).to(value.dtype)
        query, key, value = (
            part.transpose(0, 1)[None]
            for part in (_rotated(query, cos, sin), _rotated(key, cos, sin), value)
        )
        attended = attend(query, key, value, self._scale, self._window)
        hidden = hidden + self._o_proj(_heads_joined, attended)[0]
        gate, up = self._gate_up_proj(self._normed, hidden, self._mlp_norm)
        return hidden + self._down_proj(_swiglu, gate, up)[0]

    def _normed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, weight, self._epsilon)


def _rotated(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin)


def _heads_joined(attended: Tensor) -> Tensor:
    return attended.transpose(1, 2).reshape(attended.shape[2], -1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up
