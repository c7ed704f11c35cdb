"""Starts vLLM behind batchrun's interface for engines."""

from collections.abc import Callable

import torch

from batchrun.runtime.engines.vllm.backend import VllmBackend
from batchrun.runtime.engines.vllm.engine import VllmEngine
from batchrun.runtime.load_config import LoadConfig


def load_vllm(
    load_config: LoadConfig, devices: list[torch.device], notify: Callable[[str], None], memory_sharers: int
) -> VllmEngine:
    """Return an engine that has passed its health check."""
    engine = VllmEngine(load_config, VllmBackend(load_config, devices, notify, memory_sharers))
    engine.check_health()
    return engine
