"""Finds an adapter's files, and refuses the kinds that we would apply wrongly. No torch."""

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
_PAIRS_SCALE = 2.0
_SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
_NOT_PLAIN_LORA = (
    *("alora_invocation_tokens", "fan_in_fan_out", "layer_replication", "lora_bias", "modules_to_save"),
    *("target_parameters", "trainable_token_indices", "arrow_config", "kasa_config"),
)
# The others rewrite the base model's weights.
_HARMLESS_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterFiles:
    weights: Path
    peft_scaling: dict[str, Any] | None  # None for a bare file of lora_a and lora_b pairs.
    base_model: str | None = None  # The name or the path of the model that a PEFT folder was trained on.

    def refusal(self, problem: str) -> Refusal:
        return Refusal(f"adapter {self.weights}: {problem}")

    def digest(self) -> str:
        try:
            return content_hash([file_digest(self.weights), self.peft_scaling])
        except OSError as error:
            raise self.refusal(one_line(error)) from error

    def scale(self, module: str, rank: int) -> float:
        if self.peft_scaling is None:
            return _PAIRS_SCALE

        def setting(name: str, overrides: str) -> float:
            patterns = (self.peft_scaling or {})[overrides] or {}
            matching = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            return next(matching, (self.peft_scaling or {})[name])

        if setting("r", "rank_pattern") != rank:
            raise self.refusal(f"{module} has rank {rank}, which is not what adapter_config.json says")
        return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if self.peft_scaling["use_rslora"] else rank)


def find_adapter(path: Path) -> AdapterFiles:
    if path.name == "adapter_model.safetensors" and path.with_name("adapter_config.json").is_file():
        path = path.parent
    if path.is_file():
        return AdapterFiles(path.resolve(), None)
    if not path.is_dir():
        raise Refusal(f"adapter {path} does not exist; give a safetensors file or a PEFT folder")
    try:
        config = dict(json.loads((path / "adapter_config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"adapter {path}: cannot read adapter_config.json: {one_line(error)}") from error
    scaling = {name: config.get(name) for name in _SCALING}
    files = AdapterFiles(path.absolute() / "adapter_model.safetensors", scaling, config.get("base_model_name_or_path"))
    if not files.weights.is_file():
        raise files.refusal("the file is missing; load the adapter with peft, and save it again with save_pretrained")
    refused = [
        name
        for name, value in config.items()
        if value and (name in _NOT_PLAIN_LORA or (name.startswith("use_") and name not in _SCALING))
    ]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA") + ["bias"] * (config.get("bias", "none") != "none")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights") not in _HARMLESS_INITIALISATIONS)
    refused += [name for name in ("r", "lora_alpha") if type(config.get(name)) not in (int, float)]
    if refused:
        problem = f"adapter_config.json sets {refused[0]} to {config.get(refused[0])}, and only plain LoRA runs"
        raise files.refusal(f"{problem}; {MERGE_REMEDY}")
    return files
