"""Biases, penalties and the n-gram ban. The repetition penalty and the ban count the prompt too."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.table import Settings
from batchrun.runtime.transfers import upload


class Repeats:
    """What one sequence has held so far, kept up to date a token at a time."""

    def __init__(self, settings: Settings, prompt: list[int]) -> None:
        self.penalty, self._size = settings.repetition_penalty, settings.no_repeat_ngram
        self._seen = set(prompt) if self.penalty != 1 else set()
        self.seen = array("q", self._seen)
        self._ending: tuple[int, ...] = ()
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for token in prompt if self._size else ():
            self._note(token)
        self.biases = dict(settings.logit_bias)
        self.offsets: dict[int, float] = {}  # For presence and frequency.
        self._presence, self._frequency = settings.presence_penalty, settings.frequency_penalty

    @staticmethod
    def are_needed(settings: Settings) -> bool:
        adds = settings.logit_bias or settings.presence_penalty or settings.frequency_penalty
        return bool(adds or settings.repetition_penalty != 1 or settings.no_repeat_ngram)

    def append(self, token: int) -> None:
        """One that has been written."""
        self._note(token)
        if self._presence or self._frequency:
            self.offsets[token] = self.offsets.get(token, -self._presence) - self._frequency

    def _note(self, token: int) -> None:
        if self.penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self.seen.append(token)
        if self._size:
            self._ending += (token,)
            if len(self._ending) == self._size:
                self._followers[self._ending[:-1]].add(token)
                self._ending = self._ending[1:]

    @property
    def banned(self) -> list[int]:
        return list(self._followers.get(self._ending, ()))


def penalise(scores: Tensor, repeats: dict[int, Repeats]) -> None:
    """In place, on fp32 scores. `repeats` is by row. The order is vLLM's."""
    _add(scores, {row: each.biases for row, each in repeats.items() if each.biases})
    if penalised := {row: each for row, each in repeats.items() if each.seen}:
        rows, at = _places({row: each.seen for row, each in penalised.items()}, scores)
        penalties = np.ones(len(scores))
        penalties[list(penalised)] = [each.penalty for each in penalised.values()]
        old, penalty = scores.view(-1)[at], upload(penalties, scores.device, np.float32)[rows]
        scores.view(-1)[at] = torch.where(old > 0, old / penalty, old * penalty)
    _add(scores, {row: each.offsets for row, each in repeats.items() if each.offsets})


def _add(scores: Tensor, amounts: dict[int, dict[int, float]]) -> None:
    if amounts:
        _, at = _places({row: list(each) for row, each in amounts.items()}, scores)
        scores.view(-1)[at] += upload(
            [x for each in amounts.values() for x in each.values()], scores.device, np.float32
        )


def ban(scores: Tensor, repeats: dict[int, Repeats]) -> None:
    """As `penalise`. Where it would leave no token at all, it is lifted for this one step."""
    if banned := {row: tokens for row, each in repeats.items() if (tokens := each.banned)}:
        rows, at = _places(banned, scores)
        old = scores.view(-1)[at]
        scores.view(-1).index_fill_(0, at, -torch.inf)
        scores.view(-1)[at] = torch.where(scores.amax(-1)[rows] > -torch.inf, -torch.inf, old)


def _places(tokens: Mapping[int, Sequence[int]], scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's row, and its place in the flattened scores."""
    rows = np.repeat(list(tokens), list(map(len, tokens.values())))
    both = upload([rows, rows * scores.shape[1] + np.concatenate(list(tokens.values()))], scores.device)
    return both[0], both[1]
