"""Gemma 2 and 3: a GELU gate, and a norm after each mixer and MLP as well as before it."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from batchrun.runtime.config import DecoderConfig, Nonlinearities
from batchrun.runtime.models.decoder import Layer
from batchrun.runtime.models.families.family import HONOURED, Family, rope_of, without
from batchrun.runtime.models.projections import LayerSource
from batchrun.runtime.models.weights import Weights

_TOWER = ("vision_tower.", "multi_modal_projector.")


class _Layer(Layer):
    mlp_norm_name = "pre_feedforward_layernorm"

    def __init__(self, source: LayerSource) -> None:
        super().__init__(source)
        size = source.config.hidden_size
        self._after = [source.norm(f"post_{name}_layernorm", size) for name in ("attention", "feedforward")]

    def feed_forward(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        return self._normed(super().feed_forward(residual, self._normed(update, 0), adapted), 1)

    def _normed(self, update: Tensor, which: int) -> Tensor:
        nothing = torch.zeros_like(update, dtype=torch.float32)
        return self.kernels.add_and_norm(nothing, update, self._after[which], self.epsilon)


class Gemma2(Family):
    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    absent, layer_class = ("mlp_bias",), _Layer
    honoured = without(HONOURED, "hidden_act", "attn_logit_softcapping", "final_logit_softcapping")
    honoured |= {"hidden_activation": ("gelu_pytorch_tanh",)}

    @classmethod
    def describe(cls, stock: Any) -> DecoderConfig:
        config, text = super().describe(stock), stock.get_text_config()
        return replace(
            config,
            norm_offset=1.0,
            embedding_scale=config.hidden_size**0.5,
            score_scale=(config.head_dim / text.query_pre_attn_scalar) ** 0.5,
            nonlinearities=Nonlinearities(is_gelu=True, score_cap=text.attn_logit_softcapping or 0.0),
        )

    def adjusted(self, logits: Tensor) -> Tensor:
        cap = self.config.stock.get_text_config().final_logit_softcapping
        return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype) if cap else logits


class Gemma3(Gemma2):
    """Of a model with a vision tower, only the text."""

    model_types = ("gemma3", "gemma3_text")
    honoured = Gemma2.honoured | {"attn_logit_softcapping": (), "final_logit_softcapping": ()}

    @classmethod
    def describe(cls, stock: Any) -> DecoderConfig:
        config = super().describe(stock)
        local, amplitude, _ = rope_of(stock.get_text_config(), config.head_dim, False, "sliding_attention")
        if amplitude != config.rope_amplitude:
            raise ValueError("its two kinds of layer scale RoPE's amplitude differently")
        sliding = frozenset(layer for layer, window in config.windows.items() if window)
        return replace(config, head_norms=True, second_rope_frequencies=local, second_rope_layers=sliding)

    def load_rest(self, weights: Weights, pictures: object) -> None:
        for name in _TOWER:
            weights.skip(name)
            weights.skip(f"model.{name}")
