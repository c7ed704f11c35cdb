"""Everything that an engine is built from. The job makes it and sends it to workers, so it imports no torch."""

from dataclasses import dataclass, field

from batchrun.checkpoints.adapter_files import AdapterFiles
from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.prompt_format import PromptFormat


@dataclass(frozen=True)
class LoadConfig:
    """A model's files, and what the job will ask of it."""

    checkpoint: Checkpoint
    precision: str = "fp32"
    options: EngineOptions = field(default_factory=EngineOptions)
    prompt_format: PromptFormat = field(default_factory=PromptFormat)
    date: str | None = None  # What a chat template takes for today, as YYYY-MM-DD.
    adapter: AdapterFiles | None = None
    placement: str | None = None  # Where the adapter applies: "full", or from the "question" on.
    tap_layers: tuple[int, ...] = ()  # The layers whose hidden states requests may save.
    finds_evidence: bool = False
    keeps_first_pass: bool = False  # Whether a two-pass model keeps its states after the first pass.
    keeps_documents: bool = False  # Whether documents stay in the KV cache, for requests that are yet to come.
    draft: Checkpoint | None = None  # Its folder may be one file of draft heads.
    draft_taps: tuple[int, ...] = ()  # The depths whose hidden states the drafter reads.
    heads: tuple[ProbeFile, ...] = ()  # Fitted linear probes.
    head_depths: tuple[int, ...] = ()  # The depths that the probes read, or that new ones are to be fitted at.
