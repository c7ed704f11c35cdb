"""Reads config.json into what the decoder needs, and refuses what it would get wrong."""

from dataclasses import replace
from typing import Any

import torch

from batchrun.checkpoints.checkpoint import DEPTH_FILE, Checkpoint
from batchrun.checkpoints.gguf_file import GgufCheckpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import one_line
from batchrun.runtime.config import DecoderConfig, ModelConfig
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.families.family import longrope_length
from batchrun.runtime.models.quantised import gguf_model
from batchrun.runtime.models.quantised.schemes import scheme_of
from batchrun.runtime.models.single_file import lulu, owners_code

_PLACEHOLDERS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_EXIT_PROMPT_VERSION = "jev.dynamic.prompt.v2"
_EXIT_MAX_LENGTH = 8192
_LENGTHS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "n_positions")
_UNSTATED_MAX_LENGTH = 32768


def read_config(checkpoint: Checkpoint, for_own_networks: bool = True) -> ModelConfig:
    if isinstance(checkpoint, FileCheckpoint):
        return owners_code.config_of(checkpoint) if checkpoint.options.model_code else lulu.lulu_config(checkpoint)
    from transformers import AutoConfig

    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    written = {} if is_gguf else checkpoint.read_json("config.json")
    try:
        if isinstance(checkpoint, GgufCheckpoint):
            return _of_gguf(checkpoint)
        stock = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if not for_own_networks:
            return general_config(stock)
        config = _described(stock, written | (written.get("text_config") or {}))
    except Exception as error:  # transformers validates with many kinds of exception.
        raise checkpoint.refusal("config.json: " * (not is_gguf) + one_line(error)) from error
    config = replace(config, placeholder_ids=_placeholder_ids(stock))
    return _with_exit(config, checkpoint) if checkpoint.path_of(DEPTH_FILE) else config


def layer_config(written: dict[str, Any]) -> DecoderConfig:
    """For a draft layer that is described as a Llama or a Qwen3 is."""
    from transformers import AutoConfig

    family = written.get("model_type", "llama")
    if family not in ("llama", "qwen3") or written.get("hidden_act", "silu") != "silu":
        raise ValueError("its layer must be that of a llama or a qwen3, with silu")
    own = {name: value for name, value in written.items() if name not in ("model_type", "auto_map", "layer_types")}
    return FAMILIES[family].describe(AutoConfig.for_model(family, **own | {"num_hidden_layers": 1}))


def _described(stock: Any, written: dict[str, Any]) -> ModelConfig:
    """A family's model with an option that the family lacks takes the general path, and a notice names the option."""
    scheme = scheme_of(written["quantization_config"]) if written.get("quantization_config") else None
    try:
        config = _tuned(stock, written) if stock.model_type in FAMILIES else None
    except ValueError as error:
        if scheme or not FAMILIES[stock.model_type].may_take_general_path:
            raise
        if _has_option_for_own_code(stock, written):
            raise ValueError(f"{error}; it is for the model's own code (auto_map), which is never run") from error
        return replace(general_config(stock), notices=(f"config.json: {error}",))
    if config is None and scheme:
        raise ValueError(f"quantization_config needs a model of a tuned family, and {stock.model_type} is not one")
    if config is None or scheme is None:
        return config or general_config(stock)
    notice = "only the model's weights stay quantised: activations keep the full precision"
    return replace(config, is_quantised=True, notices=(notice,) * scheme.quantises_activations)


def _has_option_for_own_code(stock: Any, written: dict[str, Any]) -> bool:
    """Return whether a model that has its own code sets an option that transformers would pass over in silence."""
    if "AutoModelForCausalLM" not in (written.get("auto_map") or {}):
        return False
    known = type(stock.get_text_config())().to_dict()
    return any(name not in known for name in _unsupported_options(stock, written))


def _unsupported_options(stock: Any, written: dict[str, Any]) -> list[str]:
    family = FAMILIES[stock.model_type]
    unhonoured = [name for name, values in family.honoured.items() if written.get(name) not in (None, *values)]
    return unhonoured + [name for name in family.absent if written.get(name)]


def _tuned(stock: Any, written: dict[str, Any]) -> DecoderConfig:
    if unsupported := _unsupported_options(stock, written):
        name = unsupported[0]
        raise ValueError(f"it sets {name} to {written[name]!s:.80}, which the tuned path does not support")
    return FAMILIES[stock.model_type].describe(stock)


def _of_gguf(checkpoint: GgufCheckpoint) -> DecoderConfig:
    from transformers import AutoConfig

    written = gguf_model.written_config(checkpoint)
    config = _tuned(AutoConfig.for_model(**written), written)
    frequencies = torch.tensor(config.rope_frequencies) / gguf_model.rope_divisors(checkpoint)
    return replace(
        config, rope_frequencies=tuple(frequencies.tolist()), is_quantised=gguf_model.is_quantised(checkpoint)
    )


def _with_exit(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    written = checkpoint.read_json(DEPTH_FILE)
    depth = written.get("exit_depth")
    if not isinstance(config, DecoderConfig) or not FAMILIES[config.family].may_exit_early:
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


def _placeholder_ids(stock: Any) -> frozenset[int]:
    return frozenset(each for name in _PLACEHOLDERS if (each := getattr(stock, name, None)) is not None)


def general_config(stock: Any) -> ModelConfig:
    text = stock.get_text_config()
    max_length = next(filter(None, (getattr(text, name, None) for name in _LENGTHS)), 0)
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        max_length = longrope_length(text)
    return ModelConfig(
        reads_images=getattr(stock, "vision_config", None) is not None,
        family=stock.model_type,
        stock=stock,
        placeholder_ids=_placeholder_ids(stock),
        vocab_size=text.vocab_size,
        num_layers=text.num_hidden_layers,
        max_length=max_length if max_length > 0 else _UNSTATED_MAX_LENGTH,
    )
