"""Defines what a user can be promised about a table's labels, and the rule by which a student takes a row.

Every promise limits a number of errors to a multiple of a base. "The model's label" is what it would answer.

| Promise     | An error is a row that the student labels    | The base is the number of rows                |
| agreement   | unlike the model                             | in the table                                  |
| recall      | as something else, where the model says X    | that the model labels X                       |
| precision   | X, where the model says something else       | that are labelled X, and so does the model    |

A row's risk is the student's own probability of making that error on it.
"""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

# A student never gives a label that it is less sure of than this, even if the promise leaves room for it. On such rows
# the model is right more often.
_MIN_CONFIDENCE = 0.6
NO_RISK = -1.0  # The risk of a row on which the student's label cannot be an error of that kind.
MAX_THRESHOLD = 1.0  # Every row that the student may take has a risk below this.
_ROUNDING = 1e-9  # In floating point, 1 - 0.9 is a little less than 0.1.


class Promise(msgspec.Struct, frozen=True, omit_defaults=True):
    """One promise about one question. Its fields are stored in the output folder."""

    kind: Literal["agreement", "recall", "precision"]
    share: float
    option: str | None = None  # The option whose recall or precision it is.

    def max_errors(self, base: float) -> int:
        """Return the most errors that keep the promise."""
        slack = (1 - self.share) / self.share if self.kind == "precision" else 1 - self.share
        return math.floor(slack * base + _ROUNDING)

    def risks(self, probabilities: np.ndarray, choices: Sequence[str]) -> np.ndarray:
        """Return each row's risk, given the student's probabilities [rows, options]."""
        if self.option is None:
            return 1 - probabilities.max(axis=1)
        option = choices.index(self.option)
        is_given = probabilities.argmax(axis=1) == option
        if self.kind == "recall":
            return np.where(is_given, NO_RISK, probabilities[:, option])
        return np.where(is_given, 1 - probabilities[:, option], NO_RISK)

    def are_errors(self, given: np.ndarray, labels: np.ndarray, choices: Sequence[str]) -> np.ndarray:
        """Return which of the `given` labels are errors, where `labels` are the model's."""
        differs = given != labels
        if self.option is None:
            return differs
        option = choices.index(self.option)
        return differs & ((labels if self.kind == "recall" else given) == option)

    def are_in_base(self, given: np.ndarray, labels: np.ndarray, choices: Sequence[str]) -> np.ndarray:
        """Return which rows count towards the base, whether they end up with the `given` label or the model's."""
        if self.option is None:
            return np.ones(len(labels), bool)
        has_option = labels == choices.index(self.option)
        return has_option if self.kind == "recall" else has_option & (given == labels)


class Bound(msgspec.Struct, frozen=True):
    """A test's result: a student that takes the rows whose risk is below `threshold` makes at most `max_errors`."""

    promise: Promise
    threshold: float
    max_errors: int
    base: int  # A lower bound on the promise's base.

    def keeps(self, promise: Promise, num_removed: int) -> bool:
        """Return whether it also proves this promise, even if so many rows have left the table."""
        is_same_kind = (promise.kind, promise.option) == (self.promise.kind, self.promise.option)
        return is_same_kind and self.max_errors <= promise.max_errors(max(self.base - num_removed, 0))


def are_confident(probabilities: np.ndarray) -> np.ndarray:
    """Return the rows that a student may take at all. A row that it could not read has NaN, and is not among them."""
    return probabilities.max(axis=1) > _MIN_CONFIDENCE


def are_taken(probabilities: np.ndarray, bounds: Sequence[Bound], choices: Sequence[str]) -> np.ndarray:
    """Return the rows that the student answers."""
    is_taken = are_confident(probabilities)
    for bound in bounds:
        is_taken &= bound.promise.risks(probabilities, choices) < bound.threshold
    return is_taken
