"""Answers multiple-choice questions with linear probes, which users know as "fitted heads".

A probe is a small linear map from the hidden state of a prompt's last token to one logit for each option. The KV cache
keeps those states for the depths that the probes need. `reader.py` calls this in place of the model's LM head.

A depth is a number of layers, a path is a sequence in the scheduler, and a Reading holds one prompt's logits.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.requests import Probe
from batchrun.runtime.answers.tasks import Path
from batchrun.runtime.config import Feature
from batchrun.runtime.kernels.plain import Linear
from batchrun.runtime.kinds.kind import Reading, Readout
from batchrun.runtime.models.decoder import decoder_supporting
from batchrun.runtime.models.network import KVCache, Network
from batchrun.runtime.transfers import Download, upload


class LinearProbes:
    """A job's probes, loaded onto the same device as the model's LM head."""

    def __init__(self, files: Iterable[ProbeFile], network: Network, cache: KVCache) -> None:
        self._decoder = decoder_supporting(network, Feature.HIDDEN_STATES)
        self._cache = cache
        kernels = network.head_kernels
        self._linears: dict[str, Linear] = {}  # Keyed by the SHA-256 of the probe's file.
        for file in files:
            if not file.depth:  # It reads only an embedding.
                continue
            weight = torch.tensor(file.weight, device=kernels.device)
            bias = torch.tensor(file.bias, device=kernels.device)
            self._linears[file.sha256] = kernels.wide_linear(weight, bias)  # "Wide" means computed in fp32.

    def read(self, probe: Probe, paths: list[Path]) -> Readout:
        """Start applying the probe to these paths on the device, and return a function that waits for the readings.

        A probe without a `sha256` has not been fitted yet, so its readings carry the hidden states needed to fit it.
        """
        states = self._last_states(probe, paths)
        if not probe.sha256:
            return _readings_with_states(states, paths)
        apply_probe = self._linears[probe.sha256]
        download = Download(logits=apply_probe(states[:, 0]))  # A fitted probe reads one depth.
        return lambda: map(Reading, download.wait()["logits"].tolist())

    def _last_states(self, probe: Probe, paths: list[Path]) -> Tensor:
        """Return the hidden states of each prompt's last token, after the final norm: [paths, depths, hidden]."""
        assert self._decoder is not None
        slots = [path.prompt_slots()[-1] for path in paths]
        by_depth = []
        for depth in probe.depths:
            residuals = self._cache.residuals[depth]
            last_token_states = residuals[upload(slots, residuals.device)]
            by_depth.append(self._decoder.final_normed(last_token_states))
        return torch.stack(by_depth, 1)


def _readings_with_states(states: Tensor, paths: list[Path]) -> Readout:
    """Start copying the states to the host, and return a function that waits and returns one Reading per path."""
    download = Download(states=states)
    option_counts = [len(path.task.prompt.options) for path in paths]

    def wait() -> list[Reading]:
        readings = []
        for path_states, num_options in zip(download.wait()["states"], option_counts, strict=True):
            # This dummy logit is 0, or NaN if any state is not finite, so that `Reading.is_finite` detects bad states.
            logit = 0 * float(path_states.sum())
            readings.append(Reading([logit] * num_options, states=path_states.tobytes()))
        return readings

    return wait
