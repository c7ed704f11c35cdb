"""All that an engine is built from. No torch."""

from dataclasses import dataclass, field

from batchrun.checkpoints.adapter_files import AdapterFiles
from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.head_file import HeadFile
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.prompt_format import PromptFormat


@dataclass(frozen=True)
class LoadConfig:
    checkpoint: Checkpoint
    precision: str = "fp32"
    options: EngineOptions = field(default_factory=EngineOptions)
    prompt_format: PromptFormat = field(default_factory=PromptFormat)
    date: str | None = None  # What a chat template takes for today, as YYYY-MM-DD.
    adapter: AdapterFiles | None = None
    placement: str | None = None
    tap_layers: tuple[int, ...] = ()
    finds_evidence: bool = False
    keeps_first_pass: bool = False
    keeps_documents: bool = False  # In the cache, for requests that are yet to come.
    draft: Checkpoint | None = None  # Its folder may be one file of heads.
    draft_taps: tuple[int, ...] = ()
    heads: tuple[HeadFile, ...] = ()
    head_depths: tuple[int, ...] = ()  # Those that the heads read, or that new ones are to be fitted at.
