"""A job, as plain data."""

import glob
import os
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from batchrun.errors import Refusal
from batchrun.manifests.columns import Columns, read_questions
from batchrun.manifests.parser import Reading
from batchrun.manifests.patterns import is_pattern
from batchrun.runtime.options import EngineOptions
from batchrun.shards import Shard

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@dataclass(frozen=True)
class Job:
    """Fields are named as their flags are. Run records store them, so none is renamed or changes its default."""

    manifest: tuple[Path, ...]  # Files or glob patterns.
    model: str = DEFAULT_MODEL
    revision: str | None = None
    output: Path | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # Checked settings, for requests that lack their own.
    engine: EngineOptions = field(default_factory=EngineOptions)
    precision: str = "auto"
    adapter: Path | None = None
    placement: str | None = None
    prompt_format: Path | None = None
    pdf: str = "text"
    questions: Path | None = None
    document_field: str | None = None
    id_field: str | None = None
    devices: str | None = None
    workers: int | None = None
    gpus_per_worker: int | None = None
    shard: Shard | None = None  # None leaves it to SLURM's variables.
    shard_by: str | None = None
    limit: int | None = None
    stall_timeout: float = 600.0
    retry_errors: bool = False
    allow_errors: bool = False
    prune: bool = False
    on_mismatch: str = "refuse"

    @cached_property
    def reading(self) -> Reading:
        columns = Columns(
            self.id_field, self.document_field, read_questions(self.questions) if self.questions else None
        )
        return Reading(self.defaults, self.shard_by, self.pdf, None if columns == Columns() else columns)

    @property
    def output_path(self) -> Path:
        if self.output is not None:
            return self.output
        first, *others = self.manifest
        if others or is_pattern(first):
            raise Refusal("with several manifests or a pattern, give --output DIR")
        if first.is_dir():
            first = Path(os.path.abspath(first)) if first.name in ("", "..") else first
            return first.parent / f"{first.name}.results"
        uncompressed = first.with_suffix("") if first.suffix in (".gz", ".zst") else first
        return first.parent / f"{uncompressed.stem}.results"

    def with_absolute_paths(self) -> "Job":
        here = Path.cwd()
        manifest = tuple((Path(glob.escape(str(here))) if is_pattern(path) else here) / path for path in self.manifest)
        model = str(here / self.model) if os.path.isdir(self.model) else self.model
        files: dict[str, Any] = {
            each.name: here / value for each in fields(self) if isinstance(value := getattr(self, each.name), Path)
        }
        return replace(replace(self, **files), manifest=manifest, model=model, output=here / self.output_path)
