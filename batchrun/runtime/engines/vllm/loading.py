"""Loads a model with vLLM, and wraps it in batchrun's engine interface."""

from collections.abc import Callable

import torch

from batchrun.runtime.engines.vllm.backend import VllmBackend
from batchrun.runtime.engines.vllm.engine import VllmEngine
from batchrun.runtime.load_config import LoadConfig


def load_vllm(
    load_config: LoadConfig, devices: list[torch.device], notify: Callable[[str], None], memory_sharers: int
) -> VllmEngine:
    """Load the model, and return an engine that has passed its health check.

    `notify` shows a message to the user. `memory_sharers` is the number of workers that share the same memory,
    including this one.
    """
    engine = VllmEngine(load_config, VllmBackend(load_config, devices, notify, memory_sharers))
    engine.check_health()
    return engine
