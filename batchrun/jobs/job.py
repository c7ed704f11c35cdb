"""A job, as plain data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchrun.runtime.options import EngineOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass(frozen=True)
class Job:
    manifest: Path
    model: str = DEFAULT_MODEL
    revision: str | None = None
    output: Path | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # Checked settings, for requests that lack their own.
    engine: EngineOptions = field(default_factory=EngineOptions)
    precision: str = "auto"
    devices: str | None = None
    workers: int | None = None
    limit: int | None = None
    retry_errors: bool = False
    prune: bool = False
    on_mismatch: str = "refuse"

    @property
    def output_path(self) -> Path:
        return self.output or self.manifest.with_name(f"{self.manifest.stem}.results")
