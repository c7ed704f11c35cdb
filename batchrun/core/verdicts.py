"""Derives the columns of a decision from its options' logits or probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchrun.core.requests import Query, option_values
from batchrun.core.strategy import Scorer


def softmax(logits: list[float]) -> list[float]:
    """Return the probabilities for these logits. Logits that are not finite may give NaN, without a warning."""
    with np.errstate(invalid="ignore"):
        logprobs = np.array(logits) - np.logaddexp.reduce(logits)
        return np.exp(logprobs).tolist()


def verdict_of(query: Query, probabilities: list[float]) -> dict[str, Any]:
    """Return the columns that follow from the probabilities alone, such as the chosen option."""
    choices = query.choices or []
    best = int(np.argmax(probabilities))
    is_ordered = query.question_type == "ordered"
    is_true_or_false = query.question_type == "noul"  # "noul" is the manifest's name for a yes-or-no question.
    return {
        "choice": choices[best],
        "choice_index": best,
        "expected_value": float(np.dot(probabilities, option_values(choices))) if is_ordered else None,
        "yes_probability": probabilities[0] if is_true_or_false else None,  # "yes" is always the first choice.
    }


def columns_by(scorer: Scorer, view_scores: Sequence[Sequence[float]], state: np.ndarray | None) -> dict[str, Any]:
    """Return the columns that a scorer makes of its views' scores and the hidden state."""
    logits = scorer.logits(view_scores, state).tolist()
    return {
        "logits": logits,
        "probabilities": softmax(logits),
        "scoring": "auto",
        "projection": "fitted_head" if scorer.probe else "full_head",
        "strategy": scorer.name,
        "review_reason": scorer.review_reason,
    }


def rotation_shifts(rotations: int, num_options: int) -> list[int]:
    """Return evenly spaced shifts, such as [0, 2] for 2 rotations of 4 options. Shift s puts option s first."""
    count = min(rotations, num_options)
    return [index * num_options // count for index in range(count)]
