"""Llama 1 to 3, Mistral, Qwen2 and Qwen3, which differ only in their configs."""

from dataclasses import replace
from typing import Any, ClassVar

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family


class _Strict(Family):
    """A family that fails to load a model with an unsupported option, instead of letting transformers run it.

    Other architectures reuse these model types with extra options, which transformers would silently ignore.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    may_take_general_path = False


class Llama(_Strict):
    model_types = ("llama",)
    foreign_options = ("sliding_window", "layer_types")


class Mistral(_Strict):
    model_types = ("mistral",)
    foreign_options = ("attention_bias", "mlp_bias", "layer_types")


class Qwen2(_Strict):
    model_types = ("qwen2",)
    foreign_options = ("mlp_bias",)

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        # Qwen2 always has biases on its query, key and value projections, although its config does not say so.
        return replace(super().describe(hf_config), qkv_bias=True, output_bias=False)


class Qwen3(_Strict):
    model_types = ("qwen3",)
    foreign_options = ("mlp_bias",)

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        # Qwen3 applies an RMS norm to each head's query and key.
        return replace(super().describe(hf_config), head_norms=True)
