"""How an engine is to run. No torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EngineOptions:
    """None leaves a value to the engine."""

    execution: str = "cached"
    kernels: str = "auto"
    max_length: int | None = None
    cache_bytes: int | None = None
    step_tokens: int | None = None
    memory_fraction: float | None = None
    max_batch: int | None = None
    speculate: str | None = None
    draft: str | None = None  # A path, or a name on the hub.
    draft_tokens: int | None = None
    speculation_trace: Path | None = None
    kv_stats: Path | None = None
    kv_budget: int | None = None
    kv_window: int | None = None

    @property
    def pruning(self) -> tuple[int, int]:
        """The budget, and the window."""
        budget = self.kv_budget or 2048
        return budget, self.kv_window or max(min(128, budget // 4), 1)
