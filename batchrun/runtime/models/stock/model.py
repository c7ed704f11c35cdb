"""A model of transformers, loaded and called in the same way whichever arguments it takes."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from batchrun.errors import one_line
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.weights import PRECISIONS
from batchrun.runtime.transfers import upload


class StockModel:
    def __init__(self, load_config: LoadConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.module = device, dtype, _load(load_config, device, dtype)
        self._accepted = inspect.signature(self.module.forward).parameters.keys()

    def logits(self, tokens: Tensor, places: Any, cache: Any = None, positions: Any = None, **inputs: Any) -> Tensor:
        """At `places`, which are rows of the batch `tokens` and then their columns."""
        rows, columns = self.tensor(places)
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"], columns = columns.unique(return_inverse=True)
        if positions is not None and "position_ids" in self._accepted:
            inputs["position_ids"] = positions
        if cache is not None:
            inputs["cache" if "cache" in self._accepted else "past_key_values"] = cache
        return self.module(input_ids=tokens, use_cache=cache is not None, **inputs).logits[rows, columns]

    def tensor(self, values: Any) -> Tensor:
        return upload(values, self.device)


def _load(load_config: LoadConfig, device: torch.device, dtype: torch.dtype) -> Any:
    disable_progress_bar()
    stored = PRECISIONS[load_config.precision]
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            load_config.checkpoint.folder,
            dtype=stored,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # transformers validates with many kinds of exception.
        raise load_config.checkpoint.refusal(one_line(error)) from error
    if missing := sorted(report["missing_keys"]):
        raise load_config.checkpoint.refusal(f"the weight {missing[0]} is missing")
    if dtype != stored:
        model.to(dtype)
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.clone()  # Or it may map the file, and follow a later edit.
    return model.eval()
