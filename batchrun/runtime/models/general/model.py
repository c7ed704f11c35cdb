"""Loads a transformers model, and hides the differences between architectures' `forward` arguments.

It serves the "general path", which runs the architectures that batchrun does not implement itself (see `network.py`).
"""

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
from batchrun.runtime.models.general.pictures import GeneralPictures
from batchrun.runtime.models.unused_tensors import problem_with_unused
from batchrun.runtime.models.weights import PRECISIONS, in_files
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import upload


class GeneralModel:
    """Wraps the module that transformers loads. The strategies in `packed.py` and `padded.py` call it."""

    def __init__(self, load_config: LoadConfig, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.module = _load_module(load_config, config, device, dtype)
        # GeneralNetwork sets this if the model can take images, which it checks at start-up.
        self.pictures: GeneralPictures | None = None
        self._parameter_names = inspect.signature(self.module.forward).parameters.keys()

    @property
    def attention(self) -> str:
        """The name of the attention implementation that the text model uses."""
        return self.module.config.get_text_config()._attn_implementation

    def set_attention(self, implementation: str) -> None:
        """Change the attention of the text model alone. A vision tower keeps its own."""
        config = self.module.config
        text_parts = [name for name in config.sub_configs if getattr(config, name, None) is config.get_text_config()]
        if text_parts:
            self.module.set_attn_implementation(dict.fromkeys(text_parts, implementation))
        else:  # The whole model is its text model.
            self.module.set_attn_implementation(implementation)

    def inputs(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return the tokens and positions of a step (one forward pass, with a row per token).

        If the model takes images, the tokens are embeddings instead of ids, and a position may have three axes.
        """
        if self.pictures:
            return self.pictures.inputs(step)
        return self.tensor(step.token_ids), self.tensor(step.positions)

    def logits(self, tokens: Tensor, places: Any, cache: Any = None, positions: Any = None, **inputs: Any) -> Tensor:
        """Run a batch of token ids [sequences, length], or of their embeddings, and return some of its logits.

        `places` selects the logits, as two lists: sequence indices, and token indices within those sequences. For
        example, [[0, 1], [4, 2]] selects token 4 of sequence 0 and token 2 of sequence 1. `cache` is a transformers
        Cache object.
        """
        sequences, columns = self.tensor(places)
        if "logits_to_keep" in self._parameter_names:
            # The model then returns logits only for the distinct columns, so renumber `columns` to index into those.
            inputs["logits_to_keep"], columns = columns.unique(return_inverse=True)
        if positions is not None and "position_ids" in self._parameter_names:
            # Positions with three axes are [sequences, length, 3] here, but transformers wants [3, sequences, length].
            inputs["position_ids"] = positions if positions.dim() == 2 else positions.movedim(2, 0)
        if cache is not None:
            cache_name = "cache" if "cache" in self._parameter_names else "past_key_values"
            inputs[cache_name] = cache
        tokens_name = "inputs_embeds" if tokens.is_floating_point() else "input_ids"
        inputs[tokens_name] = tokens
        output = self.module(use_cache=cache is not None, **inputs)
        return output.logits[sequences, columns]

    def tensor(self, values: Any) -> Tensor:
        """Return integers as a tensor on the model's device."""
        return upload(values, self.device)


def _load_module(load_config: LoadConfig, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """Load the model, and raise a Refusal if a weight is missing or if transformers ignores one that matters."""
    disable_progress_bar()
    checkpoint = load_config.checkpoint
    requested_dtype = PRECISIONS[load_config.precision]
    reads_images = config.reads_images and type(config.hf_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = AutoModelForImageTextToText if reads_images else AutoModelForCausalLM
    # PyTorch's SDPA cannot soft-cap attention scores, and transformers would silently omit the cap, so use "eager".
    has_soft_cap = getattr(config.hf_config.get_text_config(), "attn_logit_softcapping", None)
    try:
        module, report = auto_class.from_pretrained(
            checkpoint.folder,
            dtype=requested_dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            attn_implementation="eager" if has_soft_cap else None,
        )
    except Exception as error:  # transformers validates with many kinds of exception.
        raise checkpoint.refusal(one_line(error)) from error
    _refuse_unused(checkpoint, report["unexpected_keys"], config)
    if report["missing_keys"]:
        raise checkpoint.refusal(f"the weight {min(report['missing_keys'])} is missing")

    if dtype != requested_dtype:  # The device lacks the requested 16-bit type, so the weights are widened to fp32.
        module.to(dtype)
    module.to(device)
    for parameter in module.parameters():
        # The weights may be memory-mapped. Copy them, so that a later change to the file cannot change the model.
        parameter.data = parameter.data.clone()
    return module.eval()


def _refuse_unused(checkpoint: Checkpoint, names: Collection[str], config: ModelConfig) -> None:
    """Raise a Refusal if any of the tensors that transformers did not load (`names`) would affect the logits."""
    if not names:
        return
    sources = in_files(checkpoint.weight_files(), checkpoint.refusal)

    def is_zero(name: str) -> bool:
        """Read a tensor from its file, and return whether it is all zeros. An unused bias of zeros is harmless."""
        return name in sources and not sources[name]().any()

    problem = problem_with_unused(names, is_zero, config.hf_config)
    if problem:
        raise checkpoint.refusal(problem)
