"""Reads decisions with fitted heads, from the states that the cache keeps at their layers."""

from collections.abc import Iterable

import torch

from batchrun.checkpoints.head_file import HeadFile
from batchrun.core.requests import Head
from batchrun.runtime.answers.tasks import Path
from batchrun.runtime.kinds.kind import Reading, Readout
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Cache, Network
from batchrun.runtime.transfers import Download, upload


class Heads:
    def __init__(self, files: Iterable[HeadFile], network: Network, cache: Cache) -> None:
        self._network, self._cache = network, cache
        kernels = network.head_kernels
        self._products = {
            each.sha256: kernels.wide_linear(
                *(torch.tensor(x, device=kernels.device) for x in (each.weight, each.bias))
            )
            for each in files
        }

    def read(self, head: Head, paths: list[Path]) -> Readout:
        """Only launches work."""
        assert isinstance(self._network, Decoder)
        slots, kept = [path.prompt_slots()[-1] for path in paths], [self._cache.residuals[x] for x in head.depths]
        states = torch.stack([self._network.final_normed(each[upload(slots, each.device)]) for each in kept], 1)
        if head.sha256:
            download = Download(logits=self._products[head.sha256](states[:, 0]))
            return lambda: map(Reading, download.wait()["logits"].tolist())
        download, counts = Download(states=states), [len(path.task.prompt.options) for path in paths]
        # Equal logits, which are finite only if the states are.
        return lambda: [
            Reading([0 * float(each.sum())] * count, states=each.tobytes())
            for each, count in zip(download.wait()["states"], counts, strict=True)
        ]
