"""SmolLM3: a Llama in which some layers have no RoPE."""

from dataclasses import replace
from typing import Any

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import Family


class SmolLm3(Family):
    model_types = ("smollm3",)

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        config = super().describe(hf_config)
        # Despite its name, no_rope_layers has a 1 for each layer that does use RoPE.
        has_rope = hf_config.no_rope_layers
        layers_without_rope = frozenset(layer for layer in range(config.num_layers) if not has_rope[layer])
        changes = {"rope_frequencies": (0.0,) * len(config.rope_frequencies)}  # These rotate nothing.
        return replace(config, second_layers=layers_without_rope, second_changes=changes)
