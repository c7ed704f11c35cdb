"""Reads decisions from a step's rows. Making a readout only launches work; `wait` brings its results to the host."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.answers.tasks import Path
from batchrun.runtime.kinds.decisions import Reading
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.sampling.race import best_tokens
from batchrun.runtime.transfers import Download, upload

_ROWS_AT_ONCE = 256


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
        chosen = logits.gather(1, padded).float()
        self._download = Download(logits=chosen, normalisers=normalisers, best=best_tokens(logits)[1])

    def wait(self) -> Iterator[tuple[Path, Reading]]:
        columns = (each.tolist() for each in self._download.wait().values())
        for path, padded, normaliser, best in zip(self._paths, *columns, strict=True):
            logits = padded[: len(_letters_of(path))]
            with np.errstate(invalid="ignore"):
                mass = np.exp(np.logaddexp.reduce(logits) - normaliser) if math.isfinite(normaliser) else math.nan
            yield path, Reading(logits, float(np.minimum(mass, 1.0)), best in _letters_of(path))


class CandidateLetters:
    """As Letters, from the letters' own rows of the head."""

    def __init__(self, network: Network, paths: list[Path], rows: Tensor) -> None:
        assert isinstance(network, Decoder)
        self._paths, self._ids = paths, network.candidate_ids
        self._download = Download(logits=network.candidate_logits(rows).float())

    def wait(self) -> Iterator[tuple[Path, Reading]]:
        for path, logits in zip(self._paths, self._download.wait()["logits"].tolist(), strict=True):
            yield path, Reading([logits[self._ids.index(token)] for token in _letters_of(path)])


class OptionTexts:
    """The log-probability of each option's own tokens. A path has one row for each of them."""

    def __init__(self, network: Network, paths: list[Path], rows: Tensor) -> None:
        self._paths, pieces = paths, []
        tokens = upload([token for path in paths for token in path.task.prompt.scored_ids], rows.device)
        for some_rows, some_tokens in zip(rows.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
            logits = network.logits(some_rows).float()
            pieces.append(logits.gather(1, some_tokens[:, None])[:, 0] - logits.logsumexp(-1))
        self._download = Download(logprobs=torch.cat(pieces))

    def wait(self) -> Iterator[tuple[Path, Reading]]:
        logprobs = iter(self._download.wait()["logprobs"].tolist())
        return ((path, Reading([sum(islice(logprobs, path.num_read))])) for path in self._paths)


Readout = Letters | CandidateLetters | OptionTexts
