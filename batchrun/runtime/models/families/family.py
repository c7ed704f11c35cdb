"""Defines the base class of all families: a Llama-style decoder, configured from a transformers config.

A family is an architecture that batchrun implements itself. A model of no family takes the "general path", on which
transformers runs it. A layer's "mixer" is the part that mixes tokens: attention, or a recurrent layer.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch

from batchrun.runtime.config import DecoderConfig, ExpertShape
from batchrun.runtime.models.decoder import Decoder

# Maps each config.json option that changes a model's computation to the values that the decoder supports. A missing or
# null option is always allowed, so an empty tuple means that the option must not be set.
SupportedValues = dict[str, tuple[object, ...]]
SUPPORTED: SupportedValues = {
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
# "dynamic" counts as unscaled, because it scales only past max_position_embeddings, which no request may exceed.
_UNSCALED_ROPE = ("default", "dynamic")
_SCALED_ROPE = ("linear", "llama3", "yarn", "longrope", "proportional")

FAMILIES: dict[str, type["Family"]] = {}  # The keys are config.json's model_type.


class Family(Decoder):
    """The base class of an architecture.

    A subclass overrides `describe` to change the config, `layer_class` to change the layers, or any method of Decoder.
    Defining a subclass registers it in FAMILIES under each of its `model_types`.
    """

    model_types: ClassVar[tuple[str, ...]]
    supported: ClassVar[SupportedValues] = SUPPORTED
    # Options of other families that transformers silently ignores for this one. A model must not set them.
    foreign_options: ClassVar[tuple[str, ...]] = ()
    # Maps each non-attention value in config.json's layer_types to the name of its mixer in `models.mixers.MIXERS`.
    mixers: ClassVar[dict[str, str]] = {}
    # Whether a checkpoint may declare an early exit: a middle layer from which it was trained to answer.
    may_exit_early = False
    # Whether a model with an unsupported option falls back to the general path. If not, loading it fails.
    may_take_general_path = True

    def __init_subclass__(cls) -> None:
        # `vars` skips inherited attributes, so a subclass cannot accidentally take over its parent's model types.
        for model_type in vars(cls)["model_types"]:
            FAMILIES[model_type] = cls

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        """Convert a transformers config, or raise ValueError if the decoder cannot run the model correctly."""
        return cls.describe_text(hf_config, hf_config.get_text_config())

    @classmethod
    def describe_text(cls, hf_config: Any, config: Any) -> DecoderConfig:
        """Do what `describe` does, with the sizes that `config` gives for the text model's layers."""
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
            raise ValueError("head_dim must be even, and num_attention_heads a multiple of num_key_value_heads")
        allows_partial_rope = "partial_rotary_factor" not in cls.supported  # An unlisted option may have any value.
        rope = rope_of(config, head_dim, may_be_partial=allows_partial_rope)
        windows, other_mixers = _read_layer_types(config, cls.mixers)
        attention_bias = bool(getattr(config, "attention_bias", False))
        return DecoderConfig(
            family=hf_config.model_type,
            hf_config=hf_config,
            vocab_size=config.vocab_size,
            num_layers=config.num_hidden_layers,
            max_length=rope.max_length,
            hidden_size=config.hidden_size,
            intermediate_size=getattr(config, "intermediate_size", 0),
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            windows=windows,
            other_mixers=other_mixers,
            norm_epsilon=config.rms_norm_eps,
            rope_frequencies=rope.frequencies,
            rope_amplitude=rope.amplitude,
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            mlp_bias=bool(getattr(config, "mlp_bias", False)),
            tied_head=hf_config.tie_word_embeddings or config.tie_word_embeddings,
        )


def with_any_value_of(*names: str) -> SupportedValues:
    """Return SUPPORTED without the named options, so that a family accepts any value for them."""
    return {name: values for name, values in SUPPORTED.items() if name not in names}


def with_experts(config: DecoderConfig, *, count: int, size: int, **shape_fields: Any) -> DecoderConfig:
    """Add a mixture of experts, by default to every layer. The keywords are fields of ExpertShape."""
    chosen = config.hf_config.get_text_config().num_experts_per_tok
    if not 0 < chosen <= count:
        raise ValueError(f"num_experts_per_tok must be from 1 to {count}, the number of experts")
    shape_fields.setdefault("layers", frozenset(range(config.num_layers)))
    return replace(config, experts=ExpertShape(count=count, chosen=chosen, size=size, **shape_fields))


def _read_layer_types(config: Any, mixers: dict[str, str]) -> tuple[dict[int, int | None], dict[int, str]]:
    """Return two dicts by layer index: attention layers' sliding windows (None if full), and other layers' mixers."""
    window = getattr(config, "sliding_window", None)
    if window is not None and window < 1:
        raise ValueError(f"sliding_window {window} must be positive or null")
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None:
        return dict.fromkeys(range(config.num_hidden_layers), window), {}
    if len(layer_types) != config.num_hidden_layers:
        raise ValueError(f"layer_types has {len(layer_types)} entries for {config.num_hidden_layers} layers")

    window_by_type: dict[str, int | None] = {"full_attention": None}
    if window is not None:
        window_by_type["sliding_attention"] = window
    windows = {}
    other_mixers = {}
    for layer, layer_type in enumerate(layer_types):
        if layer_type in window_by_type:
            windows[layer] = window_by_type[layer_type]
        elif layer_type in mixers:
            other_mixers[layer] = mixers[layer_type]
        else:
            known = " and ".join([*window_by_type, *mixers])
            raise ValueError(f"layer_types has {layer_type!r}; this model can run only {known}")
    return windows, other_mixers


class RopeShape(NamedTuple):
    """RoPE's parameters, with any scaling applied."""

    frequencies: tuple[float, ...]
    amplitude: float  # The cosines and sines are multiplied by this.
    max_length: int  # These frequencies are valid for sequences of up to this length.


def rope_of(config: Any, head_dim: int, *, may_be_partial: bool, layer_type: str = "full_attention") -> RopeShape:
    """Return the RoPE of one type of layer. If `may_be_partial`, it may rotate only some of a head's dimensions."""
    # `rope_parameters` is either one dict for all layers, or a dict of dicts by layer type, as in Gemma 3.
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    rope_type = parameters.get("rope_type", "default")
    max_length = config.max_position_embeddings
    rotary_dim = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
    if rope_type == "proportional":  # It spans the whole head, with frequencies of zero for the pairs that stay.
        rotary_dim = head_dim
    is_valid_part = may_be_partial and rotary_dim % 2 == 0 and 0 < rotary_dim < head_dim
    if rotary_dim != head_dim and not is_valid_part:
        raise ValueError("this partial_rotary_factor is not supported")

    if rope_type in _UNSCALED_ROPE:
        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        frequencies = 1.0 / parameters["rope_theta"] ** exponents
        return RopeShape(tuple(frequencies.tolist()), amplitude=1.0, max_length=max_length)
    if rope_type not in _SCALED_ROPE:
        supported = ", ".join(_UNSCALED_ROPE + _SCALED_ROPE)
        raise ValueError(
            f"rope_scaling with rope_type {rope_type!r} is not supported; the supported types are {supported}"
        )
    if rope_type == "yarn" and parameters.get("factor"):
        scaled_length = int(parameters["original_max_position_embeddings"] * parameters["factor"])
        max_length = max(max_length, scaled_length)
    if rope_type == "longrope":
        max_length = longrope_length(config)

    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    arguments = {"layer_type": layer_type} if layer_type in config.rope_parameters else {}
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](config, **arguments)
    return RopeShape(tuple(frequencies.tolist()), amplitude, max_length)


def longrope_length(config: Any) -> int:
    """Return the length past which LongRoPE switches to other frequencies.

    It is the maximum length, unless the model's family sets `long_rope_after`.
    """
    return config.rope_parameters.get("original_max_position_embeddings") or config.original_max_position_embeddings
