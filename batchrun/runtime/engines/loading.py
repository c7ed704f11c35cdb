"""Loads the engine that a job names."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from batchrun.runtime.load_config import LoadConfig

if TYPE_CHECKING:
    from batchrun.runtime.engine import Engine
    from batchrun.runtime.engines.vllm.engine import VllmEngine


def load_named_engine(
    load_config: LoadConfig, devices: list[torch.device], notify: Callable[[str], None], memory_sharers: int = 1
) -> "Engine | VllmEngine":
    if not load_config.options.is_vllm:
        from batchrun.runtime.loading import load_engine

        return load_engine(load_config, devices, notify, memory_sharers)
    from batchrun.runtime.engines.vllm.backend import VllmBackend
    from batchrun.runtime.engines.vllm.engine import VllmEngine

    engine = VllmEngine(load_config, VllmBackend(load_config, devices, notify, memory_sharers))
    engine.check_health()
    return engine
