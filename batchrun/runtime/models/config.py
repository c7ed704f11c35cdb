"""Reads config.json into what the decoder needs, and refuses what it would get wrong."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from batchrun.errors import one_line
from batchrun.runtime.models.checkpoint import Checkpoint

# Options that change what a model computes, with the values that we honour besides null.
_HONOURED: dict[str, tuple[object, ...]] = {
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
    "quantization_config": (),
}
_NOT_IN_FAMILY = {
    "llama": ("sliding_window", "layer_types"),
    "mistral": ("attention_bias", "mlp_bias", "layer_types"),
    "qwen2": ("mlp_bias",),
    "qwen3": ("mlp_bias",),
}
# Dynamic scaling starts only past max_position_embeddings, which no request may exceed.
_UNSCALED_ROPE = ("default", "dynamic")
_SCALED_ROPE = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One per layer.
    max_length: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    rope_amplitude: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_head: bool

    @property
    def num_layers(self) -> int:
        return len(self.windows)


def read_config(checkpoint: Checkpoint) -> DecoderConfig:
    _refuse_unhonoured(checkpoint)
    try:
        return _convert(AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False))
    except Exception as error:  # transformers validates with many kinds of exception.
        raise checkpoint.refusal(f"config.json: {one_line(error)}") from error


def _refuse_unhonoured(checkpoint: Checkpoint) -> None:
    written = checkpoint.read_json("config.json")
    unhonoured = [name for name, values in _HONOURED.items() if written.get(name) not in (None, *values)]
    unhonoured += [name for name in _NOT_IN_FAMILY[written["model_type"]] if written.get(name)]
    if not all(str(name).endswith("ForCausalLM") for name in written.get("architectures") or []):
        unhonoured.append("architectures")
    if unhonoured:
        value = str(written[unhonoured[0]])[:80]
        raise checkpoint.refusal(f"config.json sets {unhonoured[0]} to {value}, which batchrun does not support")


def _convert(config: Any) -> DecoderConfig:
    family = config.model_type
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("head_dim must be even, and num_attention_heads a multiple of num_key_value_heads")
    frequencies, amplitude, max_length = _rope(config, head_dim)
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return DecoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        max_length=max_length,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_amplitude=amplitude,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        tied_head=config.tie_word_embeddings,
    )


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window is not None and window < 1:
        raise ValueError(f"sliding_window {window} must be positive or null")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return (window,) * config.num_hidden_layers
    for kind in kinds:
        if kind != "full_attention" and (kind != "sliding_attention" or window is None):
            raise ValueError(f"layer_types has {kind!r}; only full_attention, and sliding_attention with a window, run")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float, int]:
    """The frequencies, the amplitude of their cosines and sines, and the longest sequence that they serve."""
    rope = config.rope_parameters
    kind, max_length = rope.get("rope_type", "default"), config.max_position_embeddings
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported")
    if kind in _UNSCALED_ROPE:
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0, max_length
    if kind not in _SCALED_ROPE:
        supported = ", ".join(_UNSCALED_ROPE + _SCALED_ROPE)
        raise ValueError(f"rope_scaling with rope_type {kind!r} is not supported; the supported types are {supported}")
    if kind == "yarn" and rope.get("factor"):
        max_length = max(max_length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, amplitude, max_length
