"""Finds a LoRA adapter's files, and rejects LoRA variants that we would apply wrongly. It does not import torch.

An adapter is either a folder that PEFT saved, or a bare safetensors file of lora_a and lora_b pairs.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchrun.checkpoints.digests import file_digest
from batchrun.core.errors import Refusal, one_line
from batchrun.core.requests import content_hash

MERGE_REMEDY = "merge it into its base model with peft's merge_and_unload, and give the result as --model"

_PEFT_CONFIG = "adapter_config.json"
_PEFT_WEIGHTS = "adapter_model.safetensors"
_BARE_FILE_SCALE = 2.0  # A bare file has no config to give alpha / r, so its scale is fixed (docs/reference/models.md).
_SCALING_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# If any of these is set, the adapter does more than plain LoRA.
_NOT_PLAIN_LORA_KEYS = (
    "alora_invocation_tokens",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
)
# The supported values of init_lora_weights. Any other, such as "pissa", also modifies the base model's weights.
_HARMLESS_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterFiles:
    """Where an adapter's weights are, and how they are to be scaled."""

    weights: Path
    peft_scaling: dict[str, Any] | None  # The scaling keys of PEFT's config, or None for a bare file.
    base_model: str | None = None  # The name or the path of the model that a PEFT folder was trained on.

    def refusal(self, problem: str) -> Refusal:
        """Return an error that names this adapter."""
        return Refusal(f"adapter {self.weights}: {problem}")

    def digest(self) -> str:
        """Return a hash of the weights and their scaling, used to check that a resumed job has the same adapter."""
        try:
            return content_hash([file_digest(self.weights), self.peft_scaling])
        except OSError as error:
            raise self.refusal(one_line(error)) from error

    def scale(self, module: str, rank: int) -> float:
        """Return the multiplier for a module's update B·A. `rank` comes from its tensors and must match the config."""
        scaling = self.peft_scaling
        if scaling is None:
            return _BARE_FILE_SCALE

        configured_rank = _value_for(module, scaling["rank_pattern"], default=scaling["r"])
        if configured_rank != rank:
            raise self.refusal(f"{module} has rank {rank}, which is not what {_PEFT_CONFIG} says")
        alpha = _value_for(module, scaling["alpha_pattern"], default=scaling["lora_alpha"])
        divisor = math.sqrt(rank) if scaling["use_rslora"] else rank
        return alpha / divisor


def find_adapter(path: Path) -> AdapterFiles:
    """Return the adapter at a path: a PEFT folder, the weights inside one, or a bare safetensors file."""
    if path.name == _PEFT_WEIGHTS and path.with_name(_PEFT_CONFIG).is_file():
        path = path.parent
    if path.is_file():
        return AdapterFiles(weights=path.resolve(), peft_scaling=None)
    if not path.is_dir():
        raise Refusal(f"adapter {path} does not exist; give a safetensors file or a PEFT folder")

    try:
        config = dict(json.loads((path / _PEFT_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"adapter {path}: cannot read {_PEFT_CONFIG}: {one_line(error)}") from error
    files = AdapterFiles(
        weights=path.absolute() / _PEFT_WEIGHTS,
        peft_scaling={key: config.get(key) for key in _SCALING_KEYS},
        base_model=config.get("base_model_name_or_path"),
    )
    if not files.weights.is_file():
        raise files.refusal("the file is missing; load the adapter with peft, and save it again with save_pretrained")

    unsupported_key = _first_unsupported_key(config)
    if unsupported_key is not None:
        problem = f"{_PEFT_CONFIG} sets {unsupported_key} to {config.get(unsupported_key)}, and only plain LoRA runs"
        raise files.refusal(f"{problem}; {MERGE_REMEDY}")
    return files


def _value_for(module: str, overrides: dict[str, float] | None, default: float) -> float:
    """Return the value of the first pattern that matches the end of a module's name, as PEFT does, or the default."""
    for pattern, value in (overrides or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _first_unsupported_key(config: dict[str, Any]) -> str | None:
    """Return a key of PEFT's config whose value makes the adapter something other than plain LoRA, if any does."""
    for key, value in config.items():
        is_variant_switch = key.startswith("use_") and key not in _SCALING_KEYS  # Such as use_dora.
        if value and (key in _NOT_PLAIN_LORA_KEYS or is_variant_switch):
            return key
    if config.get("peft_type") != "LORA":
        return "peft_type"
    if config.get("bias", "none") != "none":
        return "bias"
    if config.get("init_lora_weights") not in _HARMLESS_INITIALISATIONS:
        return "init_lora_weights"
    # The scale cannot be computed unless both of these are numbers.
    for key in ("r", "lora_alpha"):
        if type(config.get(key)) not in (int, float):
            return key
    return None
