"""Turns the logits that follow a question into an answer's columns."""

import math
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from batchrun.requests import Query, scale_of
from batchrun.runtime.prompts.variants import shifts


class Reading(NamedTuple):
    """The logits of some tokens. Without a mass, nothing is known of the others."""

    logits: list[float]
    mass: float | None = None
    top_is_letter: bool | None = None

    @property
    def probabilities(self) -> list[float]:
        return softmax(self.logits)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self.probabilities) + (self.mass or 0))


def softmax(logits: list[float]) -> list[float]:
    with np.errstate(invalid="ignore"):
        return np.exp(np.array(logits) - np.logaddexp.reduce(logits)).tolist()


def decision_columns(query: Query, readings: list[Reading]) -> dict[str, Any]:
    """`readings` are in the order of the query's prompts."""
    choices, is_text = query.choices or [], query.settings.scoring == "text"
    columns: dict[str, Any] = {"type": query.primitive or query.question_type, "calibrated": False}
    columns |= {"scoring": query.settings.scoring, "projection": "full_head"}
    if is_text:
        sums = [each.logits[0] for each in readings]
        per_character = [total / len(choice) for total, choice in zip(sums, choices, strict=True)]
        columns |= {"logits": sums, "scores": sums, "normalized_scores": per_character, "probabilities": softmax(sums)}
    else:
        columns |= _letter_columns(query, readings)
    probabilities = columns["probabilities"]
    if query.question_type == "multi_label":
        return columns | {"labels": [label for label, yes in zip(choices, probabilities, strict=True) if yes > 0.5]}
    if query.primitive not in (None, "choice"):
        return columns | {"yes_probability": probabilities[0]}
    if query.question_type == "ordered":
        columns["expected_value"] = float(np.dot(probabilities, scale_of(choices)))
    index = int(np.argmax(probabilities))
    return columns | {"choice": choices[index], "choice_index": index}


def _letter_columns(query: Query, readings: list[Reading]) -> dict[str, Any]:
    is_multi, size = query.question_type == "multi_label", len(readings[0].logits)
    orders = shifts(query.settings.rotations, size)
    # [questions, orders, options], with the options as the request has them
    logits = np.array([np.roll(each.logits, shift) for each, shift in zip(readings, cycle(orders))])
    logits = logits.reshape(-1, len(orders), size)
    shares = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
    if is_multi:
        by_order, logits = shares[..., 0].T, (logits[..., 0] - logits[..., 1]).T
    else:
        by_order, logits = shares[0], logits[0]
    columns: dict[str, Any] = {"probabilities": by_order.mean(0).tolist(), "logits": logits.mean(0).tolist()}
    if len(orders) > 1:
        agrees = shares.argmax(-1) == shares.mean(1).argmax(-1)[:, None]
        columns |= {"rotation_probabilities": by_order.tolist(), "agreement": float(agrees.mean())}
    if readings[0].mass is None:
        return columns | {"projection": "candidate_rows"}
    mass = sum(each.mass or 0 for each in readings) / len(readings)
    return columns | {"mass": mass, "top_is_letter": all(each.top_is_letter for each in readings)}
