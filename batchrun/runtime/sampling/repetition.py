"""Logit biases, the repetition, presence and frequency penalties, and the n-gram ban.

`Repeats` tracks one generation's history on the host. `penalise` and `ban` use the histories of a whole batch to change
its logits on the device. The repetition penalty and the ban count the prompt too. The presence and frequency penalties
count only generated tokens.
"""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.table import Settings
from batchrun.runtime.transfers import upload


class Repeats:
    """The tokens and n-grams that have occurred in one sequence, updated one token at a time."""

    def __init__(self, settings: Settings, prompt: list[int]) -> None:
        self.biases = dict(settings.logit_bias)

        # The repetition penalty. `seen` copies `_seen_set` to an int64 array, which NumPy reads without a Python loop.
        self.penalty = settings.repetition_penalty
        self._seen_set = set(prompt) if self.penalty != 1 else set()
        self.seen = array("q", self._seen_set)

        # The presence and frequency penalties, as an amount to add to each token's logit.
        self.offsets: dict[int, float] = {}
        self._presence_penalty = settings.presence_penalty
        self._frequency_penalty = settings.frequency_penalty

        # The n-gram ban: the last n - 1 tokens, and the tokens that have followed each such context.
        self._ngram_size = settings.no_repeat_ngram
        self._context: tuple[int, ...] = ()
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        if self._ngram_size:
            for token in prompt:
                self._note_ngram(token)

    @staticmethod
    def are_needed(settings: Settings) -> bool:
        """Return whether the settings ask for any bias, penalty or ban."""
        adds_to_logits = settings.logit_bias or settings.presence_penalty or settings.frequency_penalty
        return bool(adds_to_logits or settings.repetition_penalty != 1 or settings.no_repeat_ngram)

    @property
    def banned(self) -> list[int]:
        """The tokens that would repeat an n-gram if they came next."""
        return list(self._followers.get(self._context, ()))

    def append(self, token: int) -> None:
        """Count a token that has been generated."""
        if self.penalty != 1 and token not in self._seen_set:
            self._seen_set.add(token)
            self.seen.append(token)
        if self._ngram_size:
            self._note_ngram(token)
        if self._presence_penalty or self._frequency_penalty:
            # The presence penalty counts once, and the frequency penalty every time.
            offset = self.offsets.get(token, -self._presence_penalty)
            self.offsets[token] = offset - self._frequency_penalty

    def _note_ngram(self, token: int) -> None:
        self._context += (token,)
        if len(self._context) == self._ngram_size:
            self._followers[self._context[:-1]].add(token)
            self._context = self._context[1:]


def penalise(scores: Tensor, repeats: dict[int, Repeats]) -> None:
    """Apply the biases and penalties in place, in the same order as vLLM.

    `scores` are fp32 logits [rows, vocabulary], and `repeats` maps a row's index to its history.
    """
    _add_amounts(scores, {row: history.biases for row, history in repeats.items() if history.biases})
    _apply_repetition_penalty(scores, {row: history for row, history in repeats.items() if history.seen})
    _add_amounts(scores, {row: history.offsets for row, history in repeats.items() if history.offsets})


def ban(scores: Tensor, repeats: dict[int, Repeats]) -> None:
    """Rule out, in place, the tokens that would repeat an n-gram. The arguments are as for `penalise`.

    If that would rule out every token of a row, the row's ban is lifted for this step.
    """
    banned_by_row = {}
    for row, history in repeats.items():
        tokens = history.banned
        if tokens:
            banned_by_row[row] = tokens
    if not banned_by_row:
        return

    rows, indices = _flat_indices(banned_by_row, scores)
    flat_scores = scores.view(-1)
    old_scores = flat_scores[indices]
    flat_scores.index_fill_(0, indices, -torch.inf)
    has_token_left = scores.amax(-1)[rows] > -torch.inf
    flat_scores[indices] = torch.where(has_token_left, -torch.inf, old_scores)


def _apply_repetition_penalty(scores: Tensor, repeats: dict[int, Repeats]) -> None:
    """Penalise each token that has been seen: divide its score by the row's penalty if positive, else multiply it."""
    if not repeats:
        return
    rows, indices = _flat_indices({row: history.seen for row, history in repeats.items()}, scores)
    penalty_by_row = np.ones(len(scores))
    penalty_by_row[list(repeats)] = [history.penalty for history in repeats.values()]
    penalties = upload(penalty_by_row, scores.device, np.float32)[rows]

    flat_scores = scores.view(-1)
    old_scores = flat_scores[indices]
    flat_scores[indices] = torch.where(old_scores > 0, old_scores / penalties, old_scores * penalties)


def _add_amounts(scores: Tensor, amounts: dict[int, dict[int, float]]) -> None:
    """Add `amounts[row][token]` to `scores[row, token]`."""
    if not amounts:
        return
    _, indices = _flat_indices({row: list(by_token) for row, by_token in amounts.items()}, scores)
    values: list[float] = []
    for by_token in amounts.values():
        values.extend(by_token.values())
    scores.view(-1)[indices] += upload(values, scores.device, np.float32)


def _flat_indices(tokens_by_row: Mapping[int, Sequence[int]], scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's row, and its index in the flattened scores. Both reach the device in one copy."""
    token_lists = list(tokens_by_row.values())
    tokens_per_row = list(map(len, token_lists))
    rows = np.repeat(list(tokens_by_row), tokens_per_row)
    indices = rows * scores.shape[1] + np.concatenate(token_lists)
    uploaded = upload([rows, indices], scores.device)
    return uploaded[0], uploaded[1]
