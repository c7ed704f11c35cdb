"""Chooses each generation's next token, on the device. Making a Draws only launches work."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.constraints import forbidden_tokens
from batchrun.runtime.generation import Generation, Logprobs
from batchrun.runtime.repetition import ban, penalise
from batchrun.runtime.sampling import Weigh, best_tokens, sample
from batchrun.runtime.transfers import Download, take_rows, upload

_SANITIZED_BOUND = 1e4


class Draw(NamedTuple):
    token: int
    is_finite: bool
    confidence: float | None  # The likeliest token's probability.
    num_sanitized: int | None
    logprobs: Logprobs | None


class Draws:
    """In this order: guidance, sanitising, penalty, constraint, n-gram ban, and then sampling or the best token.

    `tokens` stays on the device, for the next step to read.
    """

    def __init__(
        self, generations: list[Generation], logits: Tensor, weigh: Weigh, with_confidence: bool = False
    ) -> None:
        """`logits` has a row for each generation, and then one for the second stream of each that is guided."""
        self._generations, self._device = generations, logits.device
        self._columns: dict[str, Tensor] = {}
        own = scores = logits[: len(generations)]
        if adjusts := any(each.adjusts_logits for each in generations):
            scores = own.to(torch.float32, copy=True)
            self._guide(scores, logits[len(generations) :])
            self._sanitize(scores)
            peaks = scores.amax(-1)
            self._restrict(scores)
        sampled = {row: each for row, each in enumerate(generations) if each.settings.temperature > 0}
        if len(sampled) < len(generations) or not adjusts:
            best, self.tokens = best_tokens(scores)
            peaks = peaks if adjusts else best
        if sampled:
            settings, noise = [each.settings for each in sampled.values()], [each.noise for each in sampled.values()]
            drawn = sample(take_rows(scores, [*sampled]), settings, noise, weigh)
            is_all = len(sampled) == len(generations)
            self.tokens = drawn if is_all else self.tokens.index_copy_(0, upload([*sampled], self._device), drawn)
        if with_confidence:
            self._columns["confidence"] = own.float().softmax(-1).amax(-1)
        self._add_logprobs(own)
        self._download = Download(tokens=self.tokens, finite=peaks.isfinite(), **self._columns)

    def wait(self) -> Iterator[Draw]:
        found, absent = self._download.wait(), [None] * len(self._generations)
        logprobs: list[Logprobs | None] = [*absent]
        for place, row in enumerate(self._with_logprobs):
            top = zip(found["top_tokens"][place], found["top_logprobs"][place], strict=True)
            logprobs[row] = Logprobs(found["logprobs"][place], list(top)[: self._generations[row].settings.logprobs])
        optional = (found.get(name, absent) for name in ("confidence", "sanitized"))
        return map(Draw._make, zip(found["tokens"], found["finite"], *optional, logprobs, strict=True))

    def _guide(self, scores: Tensor, unguided: Tensor) -> None:
        if guided := {row: x.settings.guidance for row, x in enumerate(self._generations) if x.settings.guidance != 1}:
            rows, strength = upload([*guided], self._device), upload([*guided.values()], self._device, np.float32)
            scores[rows] = unguided.float() + strength[:, None] * (scores[rows] - unguided.float())

    def _sanitize(self, scores: Tensor) -> None:
        if any(wanted := [each.settings.sanitize_logits for each in self._generations]):
            is_replaced = ~scores.isfinite() & upload(wanted, self._device, bool)[:, None]
            self._columns["sanitized"] = is_replaced.sum(-1)
            scores.copy_(torch.where(is_replaced, _sanitized(scores), scores))

    def _restrict(self, scores: Tensor) -> None:
        repeats = {row: each.repeats for row, each in enumerate(self._generations) if each.repeats}
        penalise(scores, repeats)
        if constraints := {row: each.constraint for row, each in enumerate(self._generations) if each.constraint}:
            rows = upload([*constraints], self._device)
            forbidden = forbidden_tokens([*constraints.values()], scores.shape[1], self._device)
            scores[rows] = scores[rows].masked_fill_(forbidden, -torch.inf)
        ban(scores, repeats)

    def _add_logprobs(self, logits: Tensor) -> None:
        """The model's own, before any adjustment."""
        counts = {
            row: x.settings.logprobs for row, x in enumerate(self._generations) if x.settings.logprobs is not None
        }
        self._with_logprobs = [*counts]
        if counts:
            logprobs = _sanitized(take_rows(logits, [*counts]).float()).log_softmax(-1)
            top = logprobs.topk(min(max(counts.values()), logprobs.shape[1]))
            chosen = logprobs.gather(1, take_rows(self.tokens, [*counts])[:, None])[:, 0]
            self._columns |= {"logprobs": chosen, "top_tokens": top.indices, "top_logprobs": top.values}


def _sanitized(scores: Tensor) -> Tensor:
    return scores.nan_to_num(0.0, _SANITIZED_BOUND, -_SANITIZED_BOUND)
