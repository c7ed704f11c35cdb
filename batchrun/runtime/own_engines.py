"""Chooses which of batchrun's own engines a job needs: that of a language model, an encoder's, or both."""

from collections.abc import Callable

import torch

from batchrun.checkpoints.encoder import EncoderCheckpoint
from batchrun.core.errors import Refusal
from batchrun.runtime.encoders.beside import EngineWithEncoders
from batchrun.runtime.encoders.loading import load_encoder
from batchrun.runtime.engines.interface import SessionEngine
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.loading import load_engine


def load_own_engine(
    load_config: LoadConfig, devices: list[torch.device], notify: Callable[[str], None], memory_sharers: int = 1
) -> SessionEngine:
    """Return an engine for the job's model and for the encoders that its linear probes read, or raise a Refusal."""
    checkpoint = load_config.checkpoint
    if isinstance(checkpoint, EncoderCheckpoint):
        if len(devices) > 1:
            raise Refusal("an encoder runs on one GPU; leave out --gpus-per-worker")
        options = load_config.options
        return load_encoder(checkpoint, devices[0], load_config.precision, options, load_config.heads, notify)

    # These are loaded first, since the KV cache takes the memory that is left.
    encoders: dict[str, SessionEngine] = {
        digest: load_encoder(encoder, devices[-1], probes=load_config.heads, notify=notify)
        for digest, encoder in load_config.encoders.items()
    }
    engine = load_engine(load_config, devices, notify, memory_sharers)
    return EngineWithEncoders(engine, encoders) if encoders else engine
