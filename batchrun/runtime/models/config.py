"""Reads config.json into what the decoder needs, and refuses what it would get wrong."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from batchrun.checkpoints.checkpoint import DEPTH_FILE, Checkpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.errors import one_line

# Options that change what a model computes, with the values that we honour besides null.
Honoured = dict[str, tuple[object, ...]]
_HONOURED: Honoured = {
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
    "qwen3_5": ("mlp_bias", "sliding_window"),
    "qwen3_5_text": ("mlp_bias", "sliding_window"),
}
_HYBRIDS = ("qwen3_5", "qwen3_5_text")
_HONOURED_IN_GENERAL: Honoured = {"quantization_config": ()}
_HONOURED_IN_HYBRIDS: Honoured = {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}
_PLACEHOLDERS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_EXIT_PROMPT_VERSION = "jev.dynamic.prompt.v2"
_EXIT_MAX_LENGTH = 8192
_UNSTATED_MAX_LENGTH = 32768
# Dynamic scaling starts only past max_position_embeddings, which no request may exceed.
_UNSCALED_ROPE = ("default", "dynamic")
_SCALED_ROPE = ("linear", "llama3", "yarn")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of any model. One that has no more than this takes the general path."""

    family: str
    stock: Any = None  # The config as transformers holds it.
    notices: tuple[str, ...] = ()
    vocab_size: int
    num_layers: int
    max_length: int
    exit_depth: int | None = None
    placeholder_ids: frozenset[int] = frozenset()  # Tokens that stand for images or video.


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int

    @property
    def channels(self) -> int:
        """Queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: dict[int, int | None]  # By layer. A layer that is not here is a gated-delta layer.
    delta: DeltaShape | None = None
    norm_epsilon: float
    norm_offset: float = 0.0  # Added to the stored weights of norms.
    rope_frequencies: tuple[float, ...]  # One for each pair of dimensions that turns.
    rope_axes: tuple[int, ...] = ()  # Which of a picture's time, row and column each frequency follows.
    rope_amplitude: float = 1.0
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    output_gate: bool = False
    tied_head: bool = False
    passes: int = 1  # How often the layers run. `num_layers` counts them all.


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    if isinstance(checkpoint, FileCheckpoint):
        from batchrun.runtime.models.single_file import lulu, owners_code  # They build on this module.

        return owners_code.config_of(checkpoint) if checkpoint.options.model_code else lulu.lulu_config(checkpoint)
    from transformers import AutoConfig

    _refuse_unhonoured(checkpoint)
    try:
        stock = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        config = _convert(stock) if stock.model_type in _NOT_IN_FAMILY else _general(stock)
    except Exception as error:  # transformers validates with many kinds of exception.
        raise checkpoint.refusal(f"config.json: {one_line(error)}") from error
    placeholders = {getattr(stock, name, None) for name in _PLACEHOLDERS}
    config = replace(config, placeholder_ids=frozenset(each for each in placeholders if each is not None))
    return _with_exit(config, checkpoint) if (checkpoint.folder / DEPTH_FILE).exists() else config


def layer_config(written: dict[str, Any]) -> DecoderConfig:
    """For a draft layer that is described as a Llama or a Qwen3 is."""
    from transformers import AutoConfig

    family = written.get("model_type", "llama")
    if family not in ("llama", "qwen3") or written.get("hidden_act", "silu") != "silu":
        raise ValueError("its layer must be that of a llama or a qwen3, with silu")
    own = {name: value for name, value in written.items() if name not in ("model_type", "auto_map", "layer_types")}
    return _convert(AutoConfig.for_model(family, **own | {"num_hidden_layers": 1}))


def _refuse_unhonoured(checkpoint: Checkpoint) -> None:
    written = checkpoint.read_json("config.json")
    family = str(written.get("model_type"))
    written |= written.get("text_config") or {}
    honoured = dict(_HONOURED if family in _NOT_IN_FAMILY else _HONOURED_IN_GENERAL)
    if family in _HYBRIDS:
        honoured |= _HONOURED_IN_HYBRIDS
        del honoured["partial_rotary_factor"]
    unhonoured = [name for name, values in honoured.items() if written.get(name) not in (None, *values)]
    unhonoured += [name for name in _NOT_IN_FAMILY.get(family, ()) if written.get(name)]
    if unhonoured:
        value = str(written[unhonoured[0]])[:80]
        raise checkpoint.refusal(f"config.json sets {unhonoured[0]} to {value}, which batchrun does not support")


def _with_exit(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    written = checkpoint.read_json(DEPTH_FILE)
    depth = written.get("exit_depth")
    if not isinstance(config, DecoderConfig) or config.family not in _HYBRIDS:
        problem = f"it is for Qwen3.5 models, and this is {config.family}"
    elif written.get("prompt_version") != _EXIT_PROMPT_VERSION:
        problem = f"prompt_version must be {_EXIT_PROMPT_VERSION}"
    elif written.get("full_depth") != config.num_layers:
        problem = f"full_depth must be {config.num_layers}, the number of layers"
    elif type(depth) is not int or not 0 < depth < config.num_layers:
        problem = f"exit_depth must be an integer from 1 to {config.num_layers - 1}"
    elif depth - 1 not in config.windows:
        problem = f"exit_depth {depth} must end on a full_attention layer"
    else:
        return replace(config, exit_depth=depth, max_length=min(config.max_length, _EXIT_MAX_LENGTH))
    raise checkpoint.refusal(f"{DEPTH_FILE}: {problem}")


def _general(stock: Any) -> ModelConfig:
    text = stock.get_text_config()
    max_length = getattr(text, "max_position_embeddings", None) or 0
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this length, a prefix's keys would depend on what follows it.
        max_length = rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    return ModelConfig(
        family=stock.model_type,
        stock=stock,
        vocab_size=text.vocab_size,
        num_layers=text.num_hidden_layers,
        max_length=max_length if max_length > 0 else _UNSTATED_MAX_LENGTH,
    )


def _convert(stock: Any) -> DecoderConfig:
    family, config = stock.model_type, stock.get_text_config()
    is_hybrid = family in _HYBRIDS
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("head_dim must be even, and num_attention_heads a multiple of num_key_value_heads")
    frequencies, amplitude, max_length = _rope(config, head_dim, is_hybrid)
    attention_bias = family not in ("mistral", "qwen2") and config.attention_bias
    windows = _windows(config, is_hybrid)
    return DecoderConfig(
        family=stock.model_type,
        stock=stock,
        vocab_size=config.vocab_size,
        num_layers=config.num_hidden_layers,
        max_length=max_length,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=windows,
        delta=_delta_shape(config) if len(windows) < config.num_hidden_layers else None,
        norm_epsilon=config.rms_norm_eps,
        norm_offset=float(is_hybrid),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_axes=_rope_axes(config, len(frequencies)) if is_hybrid else (),
        rope_amplitude=amplitude,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3" or is_hybrid,
        output_gate=is_hybrid,
        tied_head=stock.tie_word_embeddings or config.tie_word_embeddings,
    )


def _delta_shape(config: Any) -> DeltaShape:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    return DeltaShape(*heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim)


def _rope_axes(config: Any, count: int) -> tuple[int, ...]:
    """The axes take turns, until row and column have each had their share."""
    if config.rope_parameters.get("mrope_interleaved") is False:
        raise ValueError("mrope_interleaved must be true")
    shares = config.rope_parameters.get("mrope_section", [11, 11, 10])
    return tuple(index % 3 if index < 3 * shares[index % 3] else 0 for index in range(count))


def _windows(config: Any, is_hybrid: bool) -> dict[int, int | None]:
    window = getattr(config, "sliding_window", None)
    if window is not None and window < 1:
        raise ValueError(f"sliding_window {window} must be positive or null")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return dict.fromkeys(range(config.num_hidden_layers), window)
    if len(kinds) != config.num_hidden_layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {config.num_hidden_layers} layers")
    known = ["full_attention", *["sliding_attention"] * (window is not None), *["linear_attention"] * is_hybrid]
    for kind in kinds:
        if kind not in known:
            raise ValueError(f"layer_types has {kind!r}; this model can run only {' and '.join(known)}")
    attending = ((index, kind) for index, kind in enumerate(kinds) if kind != "linear_attention")
    return {index: window if kind == "sliding_attention" else None for index, kind in attending}


def _rope(config: Any, head_dim: int, may_be_partial: bool) -> tuple[torch.Tensor, float, int]:
    """The frequencies, the amplitude of their cosines and sines, and the longest sequence that they serve."""
    rope = config.rope_parameters
    kind, max_length = rope.get("rope_type", "default"), config.max_position_embeddings
    turning = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    if turning != head_dim and (not may_be_partial or turning % 2 or not 0 < turning < head_dim):
        raise ValueError("this partial_rotary_factor is not supported")
    if kind in _UNSCALED_ROPE:
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, turning, 2).float() / turning), 1.0, max_length
    if kind not in _SCALED_ROPE:
        supported = ", ".join(_UNSCALED_ROPE + _SCALED_ROPE)
        raise ValueError(f"rope_scaling with rope_type {kind!r} is not supported; the supported types are {supported}")
    if kind == "yarn" and rope.get("factor"):
        max_length = max(max_length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies, amplitude, max_length
