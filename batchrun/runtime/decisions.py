"""Turns the logits that follow a question into an answer's columns."""

import math
from typing import Any, NamedTuple

import numpy as np

from batchrun.requests import Query


class Reading(NamedTuple):
    """The logits of some tokens. Where only their rows of the head were multiplied, nothing is known of the rest."""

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
    (reading,) = readings
    index = int(np.argmax(reading.logits))
    columns = reading._asdict() | {
        "probabilities": reading.probabilities,
        "projection": "candidate_rows" if reading.mass is None else "full_head",
        "type": query.primitive,
        "calibrated": False,
    }
    if query.primitive not in (None, "choice"):
        return columns | {"yes_probability": reading.probabilities[0]}
    return columns | {"choice": (query.choices or [])[index], "choice_index": index}
