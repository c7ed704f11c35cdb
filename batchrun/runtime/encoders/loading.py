"""Builds the engine of an encoder."""

from collections.abc import Callable

import torch

from batchrun.checkpoints.encoder import EncoderCheckpoint
from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.errors import Refusal, one_line
from batchrun.core.kinds import EMBEDDING
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.encoders.classifier import Classifier
from batchrun.runtime.encoders.embedder import Embedder
from batchrun.runtime.encoders.encoder import Encoder
from batchrun.runtime.encoders.engine import EncoderEngine
from batchrun.runtime.encoders.packed import packed_if_possible
from batchrun.runtime.models.weights import PRECISIONS


def load_encoder(
    checkpoint: EncoderCheckpoint,
    device: torch.device,
    precision: str = "fp32",
    options: EngineOptions | None = None,
    probes: tuple[ProbeFile, ...] = (),
    notify: Callable[[str], None] = lambda notice: None,
) -> EncoderEngine:
    """Return an engine for the encoder on this device, or raise a Refusal."""
    options = options or EngineOptions()
    dtype = PRECISIONS[precision]
    encoder: Encoder
    try:
        if checkpoint.kind == EMBEDDING:
            encoder = Embedder(checkpoint, device, dtype, options.max_length, probes)
        else:
            encoder = Classifier(checkpoint, device, dtype, options.max_length)
    except Refusal:
        raise
    except Exception as error:  # The libraries validate a model's files with many kinds of exception.
        raise checkpoint.refusal(one_line(error)) from error
    encoder = packed_if_possible(encoder, uses_fast_kernels=options.kernels == "auto", notify=notify)
    return EncoderEngine(encoder, checkpoint.kind, device, options.step_tokens)
