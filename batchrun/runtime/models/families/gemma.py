"""Gemma 2 and 3. Unlike Llama, they use GELU in the MLP, and have a norm after attention and after the MLP as well."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from batchrun.runtime.config import DecoderConfig, Nonlinearities
from batchrun.runtime.models.families.family import Family, rope_of, with_any_value_of
from batchrun.runtime.models.layers import PostNormLayer
from batchrun.runtime.models.weights import Weights

_VISION_PREFIXES = ("vision_tower.", "multi_modal_projector.")


def soft_capped(logits: Tensor, config: DecoderConfig) -> Tensor:
    """Return cap * tanh(logits / cap), if the model has a cap."""
    cap = config.hf_config.get_text_config().final_logit_softcapping
    if not cap:
        return logits
    return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)


class Gemma2(Family):
    """Gemma 2, which soft-caps its attention scores and its logits."""

    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    foreign_options = ("mlp_bias",)
    layer_class = PostNormLayer
    # Gemma names its activation in hidden_activation, so hidden_act does not matter.
    supported = with_any_value_of("hidden_act", "attn_logit_softcapping", "final_logit_softcapping")
    supported |= {"hidden_activation": ("gelu_pytorch_tanh",)}

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = super().describe(hf_config)
        text_config = hf_config.get_text_config()
        return replace(
            config,
            norm_offset=1.0,  # Gemma's norms multiply by 1 + weight.
            embedding_scale=config.hidden_size**0.5,
            # The kernels divide scores by sqrt(head_dim), but Gemma divides by sqrt(query_pre_attn_scalar).
            score_scale=(config.head_dim / text_config.query_pre_attn_scalar) ** 0.5,
            nonlinearities=Nonlinearities(is_gelu=True, score_cap=text_config.attn_logit_softcapping or 0.0),
        )

    def adjusted(self, logits: Tensor) -> Tensor:
        return soft_capped(logits, self.config)


class Gemma3(Gemma2):
    """Gemma 3, whose sliding-window layers have separate RoPE frequencies. Its vision tower, if any, is not loaded."""

    model_types = ("gemma3", "gemma3_text")
    # An empty tuple means that the option must not be set, so soft caps are not supported here.
    supported = Gemma2.supported | {"attn_logit_softcapping": (), "final_logit_softcapping": ()}

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = super().describe(hf_config)
        text_config = hf_config.get_text_config()
        rope = rope_of(text_config, config.head_dim, may_be_partial=False, layer_type="sliding_attention")
        if rope.amplitude != config.rope_amplitude:
            raise ValueError("its two kinds of layer scale RoPE's amplitude differently")
        sliding_layers = frozenset(layer for layer, window in config.windows.items() if window)
        changes = {"rope_frequencies": rope.frequencies}
        return replace(config, head_norms=True, second_layers=sliding_layers, second_changes=changes)

    def load_rest(self, weights: Weights, pictures: object) -> None:
        for prefix in _VISION_PREFIXES:
            weights.skip(prefix)
            weights.skip(f"model.{prefix}")
