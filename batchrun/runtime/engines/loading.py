"""Loads the engine that a job names."""

from collections.abc import Callable
from pkgutil import resolve_name

import torch

from batchrun.runtime.engines import spec_of
from batchrun.runtime.engines.interface import SessionEngine
from batchrun.runtime.load_config import LoadConfig


def load_named_engine(
    load_config: LoadConfig, devices: list[torch.device], notify: Callable[[str], None], memory_sharers: int = 1
) -> SessionEngine:
    """Return an engine on these devices. `memory_sharers` is the number of engines sharing the devices' memory."""
    load = resolve_name(spec_of(load_config.options).loader)
    return load(load_config, devices, notify, memory_sharers)
