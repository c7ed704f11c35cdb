"""How an engine is to run. No torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineOptions:
    """None leaves a value to the engine."""

    execution: str = "cached"
    kernels: str = "auto"
    max_length: int | None = None
    cache_bytes: int | None = None
    step_tokens: int | None = None
    memory_fraction: float | None = None
