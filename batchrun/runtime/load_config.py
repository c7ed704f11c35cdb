"""Defines the settings that an engine is built from.

The job's main process creates them and sends them to the workers, so this module must not import torch.
"""

from dataclasses import dataclass, field

from batchrun.checkpoints.adapter_files import AdapterFiles
from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.encoder import EncoderCheckpoint
from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.prompt_format import PromptFormat


@dataclass(frozen=True)
class LoadConfig:
    """A model's files, and the features that the job needs from it. A "depth" is a number of layers from the input."""

    checkpoint: Checkpoint
    precision: str = "fp32"
    options: EngineOptions = field(default_factory=EngineOptions)
    prompt_format: PromptFormat = field(default_factory=PromptFormat)
    date: str | None = None  # The date that the chat template uses as today, as YYYY-MM-DD.
    adapter: AdapterFiles | None = None
    # The tokens that the adapter applies to: "full" for all of them, or "question" for those after the document.
    placement: str | None = None
    # The layers whose hidden states requests may save (`--tap-layers`).
    tap_layers: tuple[int, ...] = ()
    # Whether to keep the hidden states that `--evidence` uses to find the sentences that support an answer.
    finds_evidence: bool = False
    # Whether a model that runs its layers twice keeps its hidden states after the first pass (`--pass1-logits`).
    keeps_first_pass: bool = False
    # Whether documents stay in the KV cache after their requests finish, so that later requests can reuse them.
    keeps_documents: bool = False
    # Whether the tokens that all prompts of a question start with stay there too, even while the engine is idle.
    keeps_openings: bool = False
    # The draft model for speculative decoding. Its `folder` may instead be the path of one file of draft heads.
    draft: Checkpoint | None = None
    # The depths at which the drafter reads the main model's hidden states.
    draft_taps: tuple[int, ...] = ()
    # Fitted linear probes, which make decisions from hidden states in place of the LM head.
    heads: tuple[ProbeFile, ...] = ()
    # The depths at which those probes read hidden states, or at which new probes will be fitted.
    probe_depths: tuple[int, ...] = ()
    # The embedding models whose vectors those probes read, by their digests.
    encoders: dict[str, EncoderCheckpoint] = field(default_factory=dict)

    @property
    def encoder_kind(self) -> str | None:
        """The kind of request that the model answers if it is an encoder, or None if it is a language model."""
        return self.checkpoint.kind if isinstance(self.checkpoint, EncoderCheckpoint) else None
