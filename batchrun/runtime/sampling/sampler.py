"""Chooses each generation's next token, on the device. Making a Sampler only launches work."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.checks import MOST_LOGPROBS
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.constraints import forbidden_tokens
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.sampling.race import best_tokens, sample
from batchrun.runtime.sampling.repetition import ban, penalise
from batchrun.runtime.transfers import Download, take_rows, upload

_SANITIZED_BOUND = 1e4


class Drawn(NamedTuple):
    tokens: np.ndarray
    is_finite: np.ndarray
    confidence: np.ndarray | None  # The likeliest token's probability.
    num_sanitized: dict[int, int]  # This and the next are by row, for those that asked.
    logprobs: dict[int, list[float]]  # As a Generation keeps them.


class Sampler:
    """In this order: guidance, sanitising, penalty, constraint, n-gram ban, and then sampling or the best token.

    `tokens` stays on the device, for the next step to read.
    """

    def __init__(
        self, batch: Batch, lanes: np.ndarray, logits: Tensor, kernels: PlainKernels, with_confidence: bool = False
    ) -> None:
        """`logits` has a row for each lane, and then one for the second stream of each that is guided."""
        self.lanes, self._device = lanes, logits.device
        self._columns: dict[str, Tensor] = {}
        self._sanitizing: list[int] = []
        own = scores = logits[: len(lanes)]
        if adjusted := batch.among(lanes, batch.adjusts_logits):
            scores = own.to(torch.float32, copy=True)
            self._guide(scores, adjusted, logits[len(lanes) :])
            self._sanitize(scores, adjusted)
        sampled = np.flatnonzero(batch.is_sampled[lanes])
        is_all_sampled = len(sampled) == len(lanes)
        if adjusted or is_all_sampled:
            peaks = scores.amax(-1)
            self._restrict(scores, adjusted)
        if not is_all_sampled:
            best, self.tokens = best_tokens(scores)
            peaks = peaks if adjusted else best
        if len(sampled):
            filters, streams = batch.filters[lanes[sampled]], batch.streams[lanes[sampled]]
            drawn = sample(take_rows(scores, sampled), filters, streams, kernels)
            self.tokens = drawn if is_all_sampled else self.tokens.index_copy_(0, upload(sampled, self._device), drawn)
        if with_confidence:
            self._columns["confidence"] = own.float().softmax(-1).amax(-1)
        self._add_logprobs(own, batch.among(lanes, batch.has_logprobs))
        self._download = Download(tokens=self.tokens, finite=peaks.isfinite(), **self._columns)

    def wait(self) -> Drawn:
        found = self._download.wait()
        lists = {name: found[name].tolist() for name in self._columns if name != "confidence"}
        logprobs = {}
        for place, (row, count) in enumerate(self._logprob_counts.items()):
            top_tokens, top_logprobs = lists["top_tokens"][place], lists["top_logprobs"][place]
            logprobs[row] = [lists["logprobs"][place], *top_tokens[:count], *top_logprobs[:count]]
        sanitized = dict(zip(self._sanitizing, lists.get("sanitized", []), strict=True))
        return Drawn(found["tokens"], found["finite"], found.get("confidence"), sanitized, logprobs)

    def _guide(self, scores: Tensor, adjusted: dict[int, Generation], unguided: Tensor) -> None:
        if guided := {row: each.settings.guidance for row, each in adjusted.items() if each.settings.guidance != 1}:
            rows, strength = upload([*guided], self._device), upload([*guided.values()], self._device, np.float32)
            scores[rows] = unguided.float() + strength[:, None] * (scores[rows] - unguided.float())

    def _sanitize(self, scores: Tensor, adjusted: dict[int, Generation]) -> None:
        self._sanitizing = [row for row, each in adjusted.items() if each.settings.sanitize_logits]
        if self._sanitizing:
            rows = upload(self._sanitizing, self._device)
            self._columns["sanitized"] = (~scores[rows].isfinite()).sum(-1)
            scores[rows] = _sanitized(scores[rows])

    def _restrict(self, scores: Tensor, adjusted: dict[int, Generation]) -> None:
        repeats = {row: each.repeats for row, each in adjusted.items() if each.repeats}
        penalise(scores, repeats)
        thoughts = {row: each.thought for row, each in adjusted.items() if each.thought}
        if constraints := {row: x.constraint for row, x in adjusted.items() if x.constraint and not x.is_thinking}:
            rows = upload([*constraints], self._device)
            openings = [thoughts[row].opening_token if row in thoughts else None for row in constraints]
            forbidden = forbidden_tokens([*constraints.values()], scores.shape[1], self._device, openings)
            scores[rows] = scores[rows].masked_fill_(forbidden, -torch.inf)
        ban(scores, repeats)
        allowed = [(row, token) for row, thought in thoughts.items() for token in thought.only_tokens]
        if allowed:
            rows, tokens = upload([[row for row, _ in allowed], [token for _, token in allowed]], self._device)
            own_scores = _sanitized(scores[rows, tokens])  # A ban must not leave a row without any token.
            scores[rows] = -torch.inf
            scores[rows, tokens] = own_scores

    def _add_logprobs(self, logits: Tensor, asking: dict[int, Generation]) -> None:
        """The model's own, before any adjustment."""
        counts = self._logprob_counts = {row: each.settings.logprobs or 0 for row, each in asking.items()}
        if counts:
            logprobs = _sanitized(take_rows(logits, [*counts]).float()).log_softmax(-1)
            # Which of two equal ones comes first depends on how many are taken, so that is not left to the batch.
            top = logprobs.topk(min(MOST_LOGPROBS * any(counts.values()), logprobs.shape[1]))
            chosen = logprobs.gather(1, take_rows(self.tokens, [*counts])[:, None])[:, 0]
            self._columns |= {"logprobs": chosen, "top_tokens": top.indices, "top_logprobs": top.values}


def _sanitized(scores: Tensor) -> Tensor:
    return scores.nan_to_num(0.0, _SANITIZED_BOUND, -_SANITIZED_BOUND)
