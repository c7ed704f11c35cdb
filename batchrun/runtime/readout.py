"""Reads a step's rows on the device. Making a readout only launches work; `wait` brings its results to the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.decisions import Reading
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.sampling import best_tokens, sample
from batchrun.runtime.tasks import Path
from batchrun.runtime.transfers import Download, take_rows, upload


def _letters_of(path: Path) -> list[int]:
    return path.task.prompt.choice_token_ids or []


class Letters:
    """The logits of each decision's letters, and where they stand in the whole vocabulary."""

    def __init__(self, network: Network, paths: list[Path], rows: Tensor) -> None:
        self._paths, logits = paths, network.logits(rows)
        letters = list(map(_letters_of, paths))
        width = max(map(len, letters))
        padded = upload([ids + ids[:1] * (width - len(ids)) for ids in letters], logits.device)
        normalisers = logits.float().logsumexp(-1)
        self._download = Download(logits=logits.gather(1, padded), normalisers=normalisers, best=best_tokens(logits)[1])

    def wait(self) -> Iterator[tuple[Path, Reading]]:
        for path, padded, normaliser, best in zip(self._paths, *self._download.wait().values(), strict=True):
            logits = padded[: len(_letters_of(path))]
            with np.errstate(invalid="ignore"):
                mass = np.exp(np.logaddexp.reduce(logits) - normaliser) if math.isfinite(normaliser) else math.nan
            yield path, Reading(logits, float(np.minimum(mass, 1.0)), best in _letters_of(path))


class CandidateLetters:
    """As Letters, from the letters' own rows of the head."""

    def __init__(self, network: Network, paths: list[Path], rows: Tensor) -> None:
        assert isinstance(network, Decoder)
        self._paths, self._ids = paths, network.candidate_ids
        self._download = Download(logits=network.candidate_logits(rows))

    def wait(self) -> Iterator[tuple[Path, Reading]]:
        for path, logits in zip(self._paths, self._download.wait()["logits"], strict=True):
            yield path, Reading([logits[self._ids.index(token)] for token in _letters_of(path)])


class Draw(NamedTuple):
    token: int
    is_finite: bool
    confidence: float | None  # The likeliest token's probability.


class Draws:
    """The next token of each generation. `tokens` stays on the device, for the next step to read."""

    def __init__(self, network: Network, paths: list[Path], rows: Tensor, with_confidence: bool) -> None:
        self._paths, logits = paths, network.logits(rows)
        peaks, self.tokens = best_tokens(logits)
        generations = [path.task.generation for path in paths]
        if sampled := {row: each for row, each in enumerate(generations) if each and each.settings.temperature > 0}:
            settings, noise = zip(*((each.settings, each.noise) for each in sampled.values()), strict=True)
            drawn = sample(take_rows(logits, [*sampled]), [*settings], [*noise])
            self.tokens.index_copy_(0, upload([*sampled], logits.device), drawn)
        columns = {"tokens": self.tokens, "finite": peaks.isfinite()}
        if with_confidence:
            columns["confidence"] = torch.exp(peaks - logits.float().logsumexp(-1))
        self._download = Download(**columns)

    def wait(self) -> Iterator[tuple[Path, Draw]]:
        columns = self._download.wait()
        columns.setdefault("confidence", [None] * len(self._paths))
        return zip(self._paths, map(Draw, columns["tokens"], columns["finite"], columns["confidence"]), strict=True)
