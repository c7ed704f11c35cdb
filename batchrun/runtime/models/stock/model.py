"""A model of transformers, loaded and called in the same way whichever arguments it takes."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.logging import disable_progress_bar

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.core.errors import one_line
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.stock.pictures import StockPictures
from batchrun.runtime.models.unused_tensors import problem_with_unused
from batchrun.runtime.models.weights import PRECISIONS, in_files
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload


class StockModel:
    def __init__(self, load_config: LoadConfig, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.module = device, dtype, _load(load_config, config, device, dtype)
        self.pictures: StockPictures | None = None
        self._accepted = inspect.signature(self.module.forward).parameters.keys()

    @property
    def attention(self) -> str:
        return self.module.config.get_text_config()._attn_implementation

    def set_attention(self, implementation: str) -> None:
        """Of the text alone: a vision tower keeps its own."""
        config = self.module.config
        parts = [name for name in config.sub_configs if getattr(config, name, None) is config.get_text_config()]
        self.module.set_attn_implementation(dict.fromkeys(parts, implementation) or implementation)

    def inputs(self, step: Step) -> tuple[Tensor, Tensor]:
        """Each row's token or embedding, and its position: one number, or three."""
        if self.pictures:
            return self.pictures.inputs(step)
        return self.tensor(step.token_ids), self.tensor(step.positions)

    def logits(self, tokens: Tensor, places: Any, cache: Any = None, positions: Any = None, **inputs: Any) -> Tensor:
        """At `places`, which are rows of the batch `tokens` and then their columns."""
        rows, columns = self.tensor(places)
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"], columns = columns.unique(return_inverse=True)
        if positions is not None and "position_ids" in self._accepted:
            inputs["position_ids"] = positions if positions.dim() == 2 else positions.movedim(2, 0)
        if cache is not None:
            inputs["cache" if "cache" in self._accepted else "past_key_values"] = cache
        inputs["inputs_embeds" if tokens.is_floating_point() else "input_ids"] = tokens
        return self.module(use_cache=cache is not None, **inputs).logits[rows, columns]

    def tensor(self, values: Any) -> Tensor:
        return upload(values, self.device)


def _load(load_config: LoadConfig, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    disable_progress_bar()
    stored = PRECISIONS[load_config.precision]
    sees = config.reads_images and type(config.stock) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    try:
        model, report = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            load_config.checkpoint.folder,
            dtype=stored,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            # PyTorch's attention has no soft cap, and transformers would drop it in silence.
            attn_implementation="eager"
            if getattr(config.stock.get_text_config(), "attn_logit_softcapping", None)
            else None,
        )
    except Exception as error:  # transformers validates with many kinds of exception.
        raise load_config.checkpoint.refusal(one_line(error)) from error
    _refuse_unused(load_config.checkpoint, report["unexpected_keys"], config)
    if missing := sorted(report["missing_keys"]):
        raise load_config.checkpoint.refusal(f"the weight {missing[0]} is missing")
    if dtype != stored:
        model.to(dtype)
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.clone()  # Or it may map the file, and follow a later edit.
    return model.eval()


def _refuse_unused(checkpoint: Checkpoint, names: Collection[str], config: ModelConfig) -> None:
    """Refuse a model whose answers need a tensor that transformers has dropped."""
    if not names:
        return
    stored = in_files(checkpoint.weight_files(), checkpoint.refusal)

    def is_zero(name: str) -> bool:
        return name in stored and not stored[name]().any()

    if problem := problem_with_unused(names, is_zero, config.stock):
        raise checkpoint.refusal(problem)
