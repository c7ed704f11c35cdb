"""Converts a checkpoint's config into the runtime's own, and rejects options that batchrun would compute wrongly.

A model of a "tuned family", which is an architecture that batchrun implements itself, gets a DecoderConfig. Any other
gets a bare ModelConfig, and takes the "general path", on which transformers runs it.

Here `hf_config` is the config object that transformers parses, and `options` is the raw dict from config.json.
"""

from dataclasses import replace
from typing import Any

import torch

from batchrun.checkpoints.checkpoint import DEPTH_FILE, Checkpoint
from batchrun.checkpoints.gguf_file import GgufCheckpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import one_line
from batchrun.runtime.config import ATTENTION, DecoderConfig, Feature, ModelConfig
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.families.family import longrope_length
from batchrun.runtime.models.features import supports
from batchrun.runtime.models.quantised import gguf_model
from batchrun.runtime.models.quantised.schemes import scheme_of
from batchrun.runtime.models.single_file import lulu, owners_code

# These options name the tokens that stand for, or surround, an image or a video in a prompt.
_PLACEHOLDER_OPTIONS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
# Architectures give their maximum length under different names. The first one that is set is used.
_LENGTH_OPTIONS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "n_positions")
_DEFAULT_MAX_LENGTH = 32768  # This applies if the config gives no maximum length.
# A model with a trained early exit must declare this prompt format, and is limited to this number of tokens.
_EXIT_PROMPT_VERSION = "jev.dynamic.prompt.v2"
_EXIT_MAX_LENGTH = 8192


def read_config(checkpoint: Checkpoint, for_own_networks: bool = True) -> ModelConfig:
    """Return a model's config, or raise a Refusal (an error that is shown to the user).

    `for_own_networks` is False if another engine, such as vLLM, will run the model. A transformers folder then gets a
    bare ModelConfig, without any check that batchrun's own decoder supports it.
    """
    if isinstance(checkpoint, FileCheckpoint):
        if checkpoint.options.model_code:  # The user supplied the code that runs this model.
            return owners_code.config_of(checkpoint)
        return lulu.lulu_config(checkpoint)

    from transformers import AutoConfig

    if isinstance(checkpoint, GgufCheckpoint):
        try:
            return _gguf_config(checkpoint)
        except Exception as error:  # transformers validates with many kinds of exception.
            raise checkpoint.refusal(one_line(error)) from error

    config_json = checkpoint.read_json("config.json")
    try:
        hf_config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if not for_own_networks:
            return general_config(hf_config)
        # A multimodal model nests its language model's options under text_config.
        options = config_json | (config_json.get("text_config") or {})
        config = _tuned_or_general_config(hf_config, options)
    except Exception as error:  # transformers validates with many kinds of exception.
        raise checkpoint.refusal(f"config.json: {one_line(error)}") from error
    config = replace(config, placeholder_ids=_placeholder_ids(hf_config))
    if checkpoint.path_of(DEPTH_FILE):
        return _with_early_exit(config, checkpoint)
    return config


def layer_config(options: dict[str, Any]) -> DecoderConfig:
    """Return the config for a one-layer speculative drafter, whose `options` follow the Llama or Qwen3 format."""
    from transformers import AutoConfig

    family = options.get("model_type", "llama")
    if family not in ("llama", "qwen3") or options.get("hidden_act", "silu") != "silu":
        raise ValueError("its layer must be that of a llama or a qwen3, with silu")
    ignored = ("model_type", "auto_map", "layer_types")
    layer_options = {name: value for name, value in options.items() if name not in ignored}
    layer_options["num_hidden_layers"] = 1
    return FAMILIES[family].describe(AutoConfig.for_model(family, **layer_options))


def general_config(hf_config: Any) -> ModelConfig:
    """Return a bare ModelConfig, with only the fields that every transformers model has."""
    text_config = hf_config.get_text_config()
    return ModelConfig(
        reads_images=getattr(hf_config, "vision_config", None) is not None,
        family=hf_config.model_type,
        hf_config=hf_config,
        placeholder_ids=_placeholder_ids(hf_config),
        vocab_size=text_config.vocab_size,
        num_layers=text_config.num_hidden_layers,
        max_length=_max_length(text_config),
    )


def _max_length(text_config: Any) -> int:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        length = longrope_length(text_config)
    else:
        stated = [getattr(text_config, name, None) for name in _LENGTH_OPTIONS]
        length = next((value for value in stated if value), 0)
    return length if length > 0 else _DEFAULT_MAX_LENGTH


def _placeholder_ids(hf_config: Any) -> frozenset[int]:
    token_ids = [getattr(hf_config, name, None) for name in _PLACEHOLDER_OPTIONS]
    return frozenset(token_id for token_id in token_ids if token_id is not None)


def _tuned_or_general_config(hf_config: Any, options: dict[str, Any]) -> ModelConfig:
    """Return a DecoderConfig if a tuned family supports the model, and otherwise a bare ModelConfig.

    If the family lacks one of the model's options, the model falls back to the general path, with a notice that says
    why. Raise ValueError if that fallback is not possible, as for a quantised model.
    """
    quantisation = scheme_of(options["quantization_config"]) if options.get("quantization_config") else None
    if hf_config.model_type not in FAMILIES:
        if quantisation:
            raise ValueError(
                f"quantization_config needs a model of a tuned family, and {hf_config.model_type} is not one"
            )
        return general_config(hf_config)

    try:
        config = _tuned_config(hf_config, options)
    except ValueError as error:
        if quantisation or not FAMILIES[hf_config.model_type].may_take_general_path:
            raise
        if _has_option_for_own_code(hf_config, options):
            raise ValueError(f"{error}; it is for the model's own code (auto_map), which is never run") from error
        return replace(general_config(hf_config), notices=(f"config.json: {error}",))

    if quantisation is None:
        return config
    notice = "only the model's weights stay quantised: activations keep the full precision"
    return replace(config, is_quantised=True, notices=(notice,) if quantisation.quantises_activations else ())


def _has_option_for_own_code(hf_config: Any, options: dict[str, Any]) -> bool:
    """Return whether the model ships its own code (auto_map) and sets an unsupported option that only that code reads.

    transformers would silently ignore such an option, so the general path would give wrong answers too.
    """
    if "AutoModelForCausalLM" not in (options.get("auto_map") or {}):
        return False
    config_class = type(hf_config.get_text_config())
    known_options = config_class().to_dict()
    return any(name not in known_options for name in _unsupported_options(hf_config, options))


def _unsupported_options(hf_config: Any, options: dict[str, Any]) -> list[str]:
    """Return the names of the options that are set to a value which the model's family does not support."""
    family = FAMILIES[hf_config.model_type]
    unsupported = [name for name, values in family.supported.items() if options.get(name) not in (None, *values)]
    # `foreign_options` belong to other architectures, and must not be set at all.
    return unsupported + [name for name in family.foreign_options if options.get(name)]


def _tuned_config(hf_config: Any, options: dict[str, Any]) -> DecoderConfig:
    unsupported = _unsupported_options(hf_config, options)
    if unsupported:
        name = unsupported[0]
        raise ValueError(f"it sets {name} to {options[name]!s:.80}, which the tuned path does not support")
    return FAMILIES[hf_config.model_type].describe(hf_config)


def _gguf_config(checkpoint: GgufCheckpoint) -> DecoderConfig:
    from transformers import AutoConfig

    # Translate the GGUF metadata into the equivalent config.json.
    options = gguf_model.written_config(checkpoint)
    config = _tuned_config(AutoConfig.for_model(**options), options)
    # GGUF stores the RoPE scaling of Llama 3 and Gemma 4 as one divisor per frequency.
    frequencies = torch.tensor(config.rope_frequencies) / gguf_model.rope_divisors(checkpoint)
    return replace(
        config, rope_frequencies=tuple(frequencies.tolist()), is_quantised=gguf_model.is_quantised(checkpoint)
    )


def _with_early_exit(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Validate and add the early exit in DEPTH_FILE: a layer from which the model was trained to answer directly."""
    depth_config = checkpoint.read_json(DEPTH_FILE)
    depth = depth_config.get("exit_depth")
    if not supports(config, Feature.EARLY_EXIT) or not FAMILIES[config.family].may_exit_early:
        problem = f"it is for Qwen3.5 models, and this is {config.family}"
    elif depth_config.get("prompt_version") != _EXIT_PROMPT_VERSION:
        problem = f"prompt_version must be {_EXIT_PROMPT_VERSION}"
    elif depth_config.get("full_depth") != config.num_layers:
        problem = f"full_depth must be {config.num_layers}, the number of layers"
    elif type(depth) is not int or not 0 < depth < config.num_layers:
        problem = f"exit_depth must be an integer from 1 to {config.num_layers - 1}"
    elif config.mixer_of(depth - 1) != ATTENTION:
        problem = f"exit_depth {depth} must end on a full_attention layer"
    else:
        return replace(config, exit_depth=depth, max_length=min(config.max_length, _EXIT_MAX_LENGTH))
    raise checkpoint.refusal(f"{DEPTH_FILE}: {problem}")
