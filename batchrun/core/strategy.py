"""Defines a strategy: how a task's question with fixed choices is asked, when the task does not say.

A job chooses it from a sample of the rows (`jobs/strategy/`), and an engine follows it (`runtime/kinds/automatic.py`).
The structs are stored in the output folder, so their fields are part of its format.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np


class View(msgspec.Struct, frozen=True, omit_defaults=True):
    """One prompt for a question, which gives a score for each option."""

    # "letters" and "names" start with the document, which several questions then share. "list" starts with the question
    # and its examples, which all rows then share.
    wording: Literal["letters", "names", "list"]
    is_reversed: bool = False  # Whether the options are listed last to first.
    examples: tuple[tuple[str, int], ...] = ()  # Rows of the table, each with the index of the option that it is shown.


class Scorer(msgspec.Struct, frozen=True, omit_defaults=True):
    """Some views of a question, and the linear map from what they give to the options' logits."""

    name: str  # It goes into the `strategy` column.
    views: tuple[View, ...]
    weights: tuple[tuple[float, ...], ...] = ()  # [views, options]. Without them, the views' scores are summed.
    bias: tuple[float, ...] = ()  # [options]
    # A linear probe in place of the weights, as the bytes of a float32 array [options, hidden]. It reads the hidden
    # state at which the first view's reply would name an option.
    probe: bytes | None = None
    returns_state: bool = False  # Whether an answer's `embedding` holds that hidden state, for fitting a probe.
    review_reason: str | None = None  # Why the answers cannot be trusted, if they cannot.

    def logits(self, view_scores: Sequence[Sequence[float]], state: np.ndarray | None) -> np.ndarray:
        """Return the options' logits for one row, given each view's scores and the hidden state."""
        if self.probe is not None:
            assert state is not None
            probe = np.frombuffer(self.probe, np.float32).reshape(len(self.bias), -1)
            return probe.astype(float) @ state.astype(float) + self.bias
        scores = np.array(view_scores)
        if not self.weights:
            return scores.sum(axis=0)
        scores -= scores.mean(axis=1, keepdims=True)  # Only the differences between the options' scores mean anything.
        return (scores * self.weights).sum(axis=0) + self.bias


class Strategy(msgspec.Struct, frozen=True, omit_defaults=True):
    """The scorers of one question, and what they were chosen on."""

    scorer: Scorer
    # A scorer for the documents of at most `max_short_characters`. It has examples, which leave a long one no room.
    short_scorer: Scorer | None = None
    max_short_characters: int = 0
    sample_rows: int = 0
    correlation: float | None = None  # That between the scores of two wordings on the sample.
    is_from_small_table: bool = False  # Whether the table had too few rows for examples.

    def scorer_for(self, document: str) -> Scorer:
        if self.short_scorer and len(document) <= self.max_short_characters:
            return self.short_scorer
        return self.scorer
