"""What the families have in common: a decoder like Llama's, as a config of transformers describes it."""

from dataclasses import replace
from typing import Any, ClassVar

import torch

from batchrun.runtime.config import DecoderConfig, ExpertShape
from batchrun.runtime.models.decoder import Decoder

# Options that change what a model computes, with the values that we honour besides null.
Honoured = dict[str, tuple[object, ...]]
HONOURED: Honoured = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "compression_config": (),
    "dual_chunk_attention_config": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
    "quantization": (),
}
# Dynamic scaling starts only past max_position_embeddings, which no request may exceed.
_UNSCALED_ROPE = ("default", "dynamic")
_SCALED_ROPE = ("linear", "llama3", "yarn", "longrope")

FAMILIES: dict[str, type["Family"]] = {}  # By model_type.


class Family(Decoder):
    """A subclass adds its differences: to the config in `describe`, to a layer in `layer_class`, or to any method."""

    model_types: ClassVar[tuple[str, ...]]
    honoured: ClassVar[Honoured] = HONOURED
    absent: ClassVar[tuple[str, ...]] = ()  # Options of other families, which its own code would pass over.
    has_recurrence = may_exit_early = False
    may_take_general_path = True  # With an option that it does not honour.

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls)["model_types"], cls))

    @classmethod
    def describe(cls, stock: Any) -> DecoderConfig:
        """Raises ValueError for what the decoder would get wrong."""
        config = stock.get_text_config()
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
            raise ValueError("head_dim must be even, and num_attention_heads a multiple of num_key_value_heads")
        frequencies, amplitude, max_length = rope_of(config, head_dim, "partial_rotary_factor" not in cls.honoured)
        attention_bias, mlp_bias = (bool(getattr(config, name, False)) for name in ("attention_bias", "mlp_bias"))
        return DecoderConfig(
            family=stock.model_type,
            stock=stock,
            vocab_size=config.vocab_size,
            num_layers=config.num_hidden_layers,
            max_length=max_length,
            hidden_size=config.hidden_size,
            intermediate_size=getattr(config, "intermediate_size", 0),
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            windows=_windows(config, cls.has_recurrence),
            norm_epsilon=config.rms_norm_eps,
            rope_frequencies=frequencies,
            rope_amplitude=amplitude,
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            mlp_bias=mlp_bias,
            tied_head=stock.tie_word_embeddings or config.tie_word_embeddings,
        )


def without(honoured: Honoured, *names: str) -> Honoured:
    """For a family that honours every value of these."""
    return {name: values for name, values in honoured.items() if name not in names}


def with_experts(config: DecoderConfig, count: int, size: int, **others: Any) -> DecoderConfig:
    """`others` are fields of ExpertShape. By default every layer has experts."""
    chosen = config.stock.get_text_config().num_experts_per_tok
    if not 0 < chosen <= count:
        raise ValueError(f"num_experts_per_tok must be from 1 to {count}, the number of experts")
    others.setdefault("layers", frozenset(range(config.num_layers)))
    return replace(config, experts=ExpertShape(count, chosen, size, **others))


def _windows(config: Any, has_recurrence: bool) -> dict[int, int | None]:
    window = getattr(config, "sliding_window", None)
    if window is not None and window < 1:
        raise ValueError(f"sliding_window {window} must be positive or null")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return dict.fromkeys(range(config.num_hidden_layers), window)
    if len(kinds) != config.num_hidden_layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {config.num_hidden_layers} layers")
    known = ["full_attention", *["sliding_attention"] * (window is not None), *["linear_attention"] * has_recurrence]
    for kind in kinds:
        if kind not in known:
            raise ValueError(f"layer_types has {kind!r}; this model can run only {' and '.join(known)}")
    attending = ((index, kind) for index, kind in enumerate(kinds) if kind != "linear_attention")
    return {index: window if kind == "sliding_attention" else None for index, kind in attending}


def rope_of(
    config: Any, head_dim: int, may_be_partial: bool, layer_type: str = "full_attention"
) -> tuple[tuple[float, ...], float, int]:
    """The frequencies, the amplitude of their cosines and sines, and the longest sequence that they serve."""
    by_type = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
    rope = config.rope_parameters.get(layer_type, config.rope_parameters)
    kind, max_length = rope.get("rope_type", "default"), config.max_position_embeddings
    turning = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    if turning != head_dim and (not may_be_partial or turning % 2 or not 0 < turning < head_dim):
        raise ValueError("this partial_rotary_factor is not supported")
    if kind in _UNSCALED_ROPE:
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, turning, 2).float() / turning)
        return tuple(frequencies.tolist()), 1.0, max_length
    if kind not in _SCALED_ROPE:
        supported = ", ".join(_UNSCALED_ROPE + _SCALED_ROPE)
        raise ValueError(f"rope_scaling with rope_type {kind!r} is not supported; the supported types are {supported}")
    if kind == "yarn" and rope.get("factor"):
        max_length = max(max_length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if kind == "longrope":
        max_length = longrope_length(config)
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, **by_type)
    return tuple(frequencies.tolist()), amplitude, max_length


def longrope_length(config: Any) -> int:
    """Past it the frequencies change, so a prefix's keys would depend on what follows it."""
    return config.rope_parameters.get("original_max_position_embeddings") or config.original_max_position_embeddings
