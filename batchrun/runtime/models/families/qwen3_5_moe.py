"""Qwen3.5 with a mixture of experts. Every token goes through one shared expert as well as its routed experts."""

from typing import Any

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.models.families.family import with_experts
from batchrun.runtime.models.families.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    may_take_general_path = True  # Unlike dense Qwen3.5, a model with an unsupported option falls back to transformers.

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        text_config = hf_config.get_text_config()
        return with_experts(
            super().describe(hf_config),
            count=text_config.num_experts,
            size=text_config.moe_intermediate_size,
            shared_size=text_config.shared_expert_intermediate_size,
        )
