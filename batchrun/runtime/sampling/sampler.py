"""Chooses each generation's next token from a step's logits, on the device.

Making a `Sampler` only launches work, and never waits for the device. `Sampler.wait` then fetches the results, so the
engine can launch the next step in between.

A batch slot is a running generation's index in the arrays of `Batch`. "Logits" are the model's own, and "scores" are
the logits after guidance, penalties and constraints. A "thought" is a model's reasoning before its answer.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.checks import MOST_LOGPROBS
from batchrun.runtime.kernels.greedy import Masks
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.constraints import allowed_tokens
from batchrun.runtime.sampling.draw import sample
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.sampling.repetition import ban, penalise
from batchrun.runtime.sampling.thought import Thought
from batchrun.runtime.transfers import Download, take_rows, upload

_SANITIZED_BOUND = 1e4  # Sanitising replaces an infinite logit with plus or minus this value, and NaN with 0.


class Drawn(NamedTuple):
    """A Sampler's results on the host. Rows are in the order of its batch slots."""

    tokens: np.ndarray  # [rows]
    is_finite: np.ndarray  # [rows]: whether the largest logit was finite. If not, the token is meaningless.
    confidence: np.ndarray | None  # [rows]: the likeliest token's probability. It is None without `with_confidence`.
    num_sanitized: dict[int, int]  # For each row with `sanitize_logits`, the number of logits that were replaced.
    # For each row that asked: its token's log-probability, the likeliest tokens' ids, and their log-probabilities.
    logprobs: dict[int, list[float]]


class Sampler:
    """Picks the next token for each of the given batch slots.

    The order is: guidance, sanitising, penalties, constraint, n-gram ban, and then a random draw or the best token.
    `tokens` stays on the device, for the next step to read.
    """

    def __init__(
        self,
        batch: Batch,
        batch_slots: np.ndarray,
        logits: Tensor,
        kernels: PlainKernels,
        with_confidence: bool = False,
    ) -> None:
        """Launch the sampling on the device.

        `logits` has a row for each batch slot. After those comes one more row for each generation that uses
        classifier-free guidance, with its unconditional logits (from a sequence that omits all but the prompt's last
        token).
        """
        self.batch_slots = batch_slots
        self._device = logits.device
        self._extras: dict[str, Tensor] = {}  # The optional results, which are copied to the host with the tokens.
        self._sanitized_rows: list[int] = []
        self._top_logprob_counts: dict[int, int] = {}  # The `logprobs` setting of each row that has one.

        raw_logits = logits[: len(batch_slots)]
        scores = raw_logits
        largest_scores = None  # Each row's maximum. It is only used to detect NaN and infinite logits.
        adjusted = batch.among(batch_slots, batch.adjusts_logits)  # The generations that adjust their logits, by row.
        if adjusted:
            scores = raw_logits.to(torch.float32, copy=True)
            self._guide(scores, adjusted, unguided=logits[len(batch_slots) :])
            self._sanitize(scores, adjusted)
            largest_scores = scores.amax(-1)  # Take it now, since `_restrict` could mask a NaN or infinite logit.
            self._restrict(scores, adjusted)

        sampled_rows = np.flatnonzero(batch.is_sampled[batch_slots])
        if len(sampled_rows) == len(batch_slots):
            if largest_scores is None:
                largest_scores = scores.amax(-1)
            self.tokens = self._draw(batch, scores, sampled_rows, kernels)
        else:  # Pick greedily for every row, and then overwrite the rows that sample.
            only_constrained = batch.among(batch_slots, batch.is_constrained & ~batch.adjusts_logits)
            best_scores, self.tokens = kernels.best_tokens(scores, _masks_of(only_constrained))
            if largest_scores is None:
                largest_scores = best_scores
            if len(sampled_rows):
                sampled_tokens = self._draw(batch, scores, sampled_rows, kernels)
                self.tokens.index_copy_(0, upload(sampled_rows, self._device), sampled_tokens)

        if with_confidence:
            self._extras["confidence"] = raw_logits.float().softmax(-1).amax(-1)
        self._add_logprobs(raw_logits, batch.among(batch_slots, batch.has_logprobs))
        self._download = Download(tokens=self.tokens, finite=largest_scores.isfinite(), **self._extras)

    def wait(self) -> Drawn:
        """Wait for the results to reach the host, and return them."""
        arrays = self._download.wait()
        num_sanitized = {}
        if self._sanitized_rows:
            num_sanitized = dict(zip(self._sanitized_rows, arrays["sanitized"].tolist(), strict=True))
        return Drawn(
            tokens=arrays["tokens"],
            is_finite=arrays["finite"],
            confidence=arrays.get("confidence"),
            num_sanitized=num_sanitized,
            logprobs=self._logprobs_by_row(arrays),
        )

    def _draw(self, batch: Batch, scores: Tensor, rows: np.ndarray, kernels: PlainKernels) -> Tensor:
        """Return a random token for each of these rows, by its own settings and from its own random stream."""
        batch_slots = self.batch_slots[rows]
        return sample(take_rows(scores, rows), batch.filters[batch_slots], batch.streams[batch_slots], kernels)

    def _guide(self, scores: Tensor, generations: dict[int, Generation], unguided: Tensor) -> None:
        """Apply classifier-free guidance in place. `unguided` has the unconditional logits of each guided row."""
        guided_rows = [row for row, generation in generations.items() if generation.settings.guidance != 1]
        if not guided_rows:
            return
        rows = upload(guided_rows, self._device)
        strengths = upload([generations[row].settings.guidance for row in guided_rows], self._device, np.float32)
        unguided = unguided.float()
        scores[rows] = unguided + strengths[:, None] * (scores[rows] - unguided)

    def _sanitize(self, scores: Tensor, generations: dict[int, Generation]) -> None:
        """Count and replace the scores that are not finite, in the rows that ask for that."""
        self._sanitized_rows = [row for row, generation in generations.items() if generation.settings.sanitize_logits]
        if not self._sanitized_rows:
            return
        rows = upload(self._sanitized_rows, self._device)
        self._extras["sanitized"] = (~scores[rows].isfinite()).sum(-1)
        scores[rows] = _sanitized(scores[rows])

    def _restrict(self, scores: Tensor, generations: dict[int, Generation]) -> None:
        """Apply the penalties, the constraints, the n-gram ban and the tokens that a thought forces, in place."""
        repeats = {row: generation.repeats for row, generation in generations.items() if generation.repeats}
        thoughts = {row: generation.thought for row, generation in generations.items() if generation.thought}
        penalise(scores, repeats)
        masks = _masks_of(generations)
        if masks:
            masks.apply(scores)
        ban(scores, repeats)
        self._force_thought_tokens(scores, thoughts)

    def _force_thought_tokens(self, scores: Tensor, thoughts: dict[int, Thought]) -> None:
        """Mask all but the tokens that a thought requires next, such as </think> once its budget is spent."""
        allowed_rows = []
        only_tokens = []
        for row, thought in thoughts.items():
            for token in thought.only_tokens:
                allowed_rows.append(row)
                only_tokens.append(token)
        if not allowed_rows:
            return
        rows, tokens = upload([allowed_rows, only_tokens], self._device)
        # The n-gram ban may have set these scores to -inf. Make them finite, or the row would have no token left.
        allowed_scores = _sanitized(scores[rows, tokens])
        scores.index_fill_(0, rows, -torch.inf)  # Assigning a number would upload it, and wait for the device.
        scores[rows, tokens] = allowed_scores

    def _add_logprobs(self, raw_logits: Tensor, generations: dict[int, Generation]) -> None:
        """Compute log-probabilities for these rows. They are the model's own, before any adjustment."""
        if not generations:
            return
        self._top_logprob_counts = {row: generation.settings.logprobs or 0 for row, generation in generations.items()}
        rows = list(generations)
        logits = take_rows(raw_logits, rows).float()
        logprobs = _sanitized(logits).log_softmax(-1)

        # The order of ties in `topk` depends on k. A fixed k keeps a row's result independent of the other rows.
        num_top = MOST_LOGPROBS if any(self._top_logprob_counts.values()) else 0
        top = logprobs.topk(min(num_top, logprobs.shape[1]))
        chosen_tokens = take_rows(self.tokens, rows)
        self._extras["logprobs"] = logprobs.gather(1, chosen_tokens[:, None])[:, 0]
        self._extras["top_tokens"] = top.indices
        self._extras["top_logprobs"] = top.values

    def _logprobs_by_row(self, arrays: dict[str, np.ndarray]) -> dict[int, list[float]]:
        """Return, for each row that asked, a flat list in the layout of `Drawn.logprobs`."""
        if not self._top_logprob_counts:
            return {}
        chosen_logprobs = arrays["logprobs"].tolist()
        top_tokens = arrays["top_tokens"].tolist()
        top_logprobs = arrays["top_logprobs"].tolist()
        by_row = {}
        for index, (row, count) in enumerate(self._top_logprob_counts.items()):
            by_row[row] = [chosen_logprobs[index], *top_tokens[index][:count], *top_logprobs[index][:count]]
        return by_row


def _masks_of(generations: dict[int, Generation]) -> Masks | None:
    """Return the tokens that would not break each row's schema or pattern. A thought is not constrained."""
    constrained_rows = []
    constraints = []
    opening_tokens = []  # For each row, a token like <think> that stays allowed so that the model can think first.
    for row, generation in generations.items():
        if generation.constraint and not generation.is_thinking:
            constrained_rows.append(row)
            constraints.append(generation.constraint)
            opening_tokens.append(generation.thought.opening_token if generation.thought else None)
    if not constraints:
        return None
    return Masks(constrained_rows, allowed_tokens(constraints, also_allowed=opening_tokens))


def _sanitized(scores: Tensor) -> Tensor:
    return scores.nan_to_num(nan=0.0, posinf=_SANITIZED_BOUND, neginf=-_SANITIZED_BOUND)
