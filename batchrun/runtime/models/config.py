"""Reads config.json into what the decoder needs, and refuses what it would get wrong."""

from dataclasses import replace
from typing import Any

from batchrun.checkpoints.checkpoint import DEPTH_FILE, Checkpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.errors import one_line
from batchrun.runtime.config import DecoderConfig, ModelConfig
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.families.family import Honoured
from batchrun.runtime.models.single_file import lulu, owners_code

_HONOURED_IN_GENERAL: Honoured = {"quantization_config": ()}
_PLACEHOLDERS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_EXIT_PROMPT_VERSION = "jev.dynamic.prompt.v2"
_EXIT_MAX_LENGTH = 8192
_UNSTATED_MAX_LENGTH = 32768


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    if isinstance(checkpoint, FileCheckpoint):
        return owners_code.config_of(checkpoint) if checkpoint.options.model_code else lulu.lulu_config(checkpoint)
    from transformers import AutoConfig

    _refuse_unhonoured(checkpoint)
    try:
        stock = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        config = FAMILIES[stock.model_type].describe(stock) if stock.model_type in FAMILIES else _general(stock)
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
    return FAMILIES[family].describe(AutoConfig.for_model(family, **own | {"num_hidden_layers": 1}))


def _refuse_unhonoured(checkpoint: Checkpoint) -> None:
    written = checkpoint.read_json("config.json")
    family = FAMILIES.get(str(written.get("model_type")))
    written |= written.get("text_config") or {}
    honoured, absent = (family.honoured, family.absent) if family else (_HONOURED_IN_GENERAL, ())
    unhonoured = [name for name, values in honoured.items() if written.get(name) not in (None, *values)]
    unhonoured += [name for name in absent if written.get(name)]
    if unhonoured:
        value = str(written[unhonoured[0]])[:80]
        raise checkpoint.refusal(f"config.json sets {unhonoured[0]} to {value}, which batchrun does not support")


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
