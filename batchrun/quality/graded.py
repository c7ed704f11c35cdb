"""Holds the rows that have a gold value, in blocks of columns.

A gold value is a row's known right answer. A decision is an answer that is chosen among options. It has one part, or
for a multi-label question one for each label. A review is a person's labelling of the least confident rows.

`gold.py` makes these blocks, and metrics, calibration and the report read them. A question's blocks are never joined,
since that would copy them all.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchrun.io.schema import Row
from batchrun.quality.decisions import MULTI_LABEL, Probabilities

MAX_UNMATCHED_EXAMPLES = 3


@dataclass(frozen=True)
class Decisions:
    """A block of decisions with one question id, one type and one number of options."""

    question_id: str | None
    rows: pa.Table  # Their ids, and the other columns that the caller wants to stay with them.
    option_sets: pa.Array  # The distinct lists of choices.
    option_set_of_row: np.ndarray  # Indices into `option_sets`.
    probabilities: Probabilities
    gold: np.ndarray  # [rows, parts]: the correct options.
    normalized_predictions: np.ndarray | None = None  # By normalised score, or -1 for a row without such scores.
    expected_values: np.ndarray | None = None  # NaN for a row without one.
    is_from_review: bool = False  # The rows have gold values because the model doubted them, so they are no sample.

    def __len__(self) -> int:
        return len(self.gold)

    @property
    def is_correct(self) -> np.ndarray:
        """Whether each row's prediction equals its gold value in every part."""
        return (self.probabilities.predictions() == self.gold).all(axis=1)

    def take(self, indices: np.ndarray) -> "Decisions":
        return replace(
            self,
            rows=self.rows.take(indices),
            option_set_of_row=self.option_set_of_row[indices],
            probabilities=self.probabilities.take(indices),
            gold=self.gold[indices],
            normalized_predictions=_take_if_present(self.normalized_predictions, indices),
            expected_values=_take_if_present(self.expected_values, indices),
        )

    def row(self, index: int) -> Row:
        """Return as much of one stored row as the block holds."""
        return {
            "id": self.rows["id"][index].as_py(),
            "question_id": self.question_id,
            "type": MULTI_LABEL if self.probabilities.is_multi_label else None,
            "choices": self.option_sets[int(self.option_set_of_row[index])].as_py(),
            "probabilities": self.probabilities.values[index].tolist(),
        }


def _take_if_present(column: np.ndarray | None, indices: np.ndarray) -> np.ndarray | None:
    return None if column is None else column[indices]


@dataclass(frozen=True)
class Texts:
    """A block of generations with one question id, already compared with their gold values."""

    question_id: str | None
    rows: pa.Table
    is_correct: np.ndarray  # Whether each text matches exactly.
    f1: np.ndarray
    is_from_review: bool = False

    def __len__(self) -> int:
        return len(self.f1)

    def take(self, indices: np.ndarray) -> "Texts":
        return replace(self, rows=self.rows.take(indices), is_correct=self.is_correct[indices], f1=self.f1[indices])


@dataclass
class Question:
    """The rows of one question id that have a gold value: blocks of those that are judged, and counts of the rest."""

    fields: set[str] = field(default_factory=set)  # The names of the fields that the gold values came from.
    read_as: str | None = None  # One of `readings.READINGS`.
    decisions: list[Decisions] = field(default_factory=list)
    texts: list[Texts] = field(default_factory=list)
    unmatched: int = 0  # Gold values that name no option.
    unreadable: int = 0  # Those of them that do not just stand for a missing value. Leaving them out biases a metric.
    unmatched_examples: list[str] = field(default_factory=list)
    errors: int = 0
    stale: int = 0  # Answers to what the manifest no longer asks.
    seen: int = 0  # Rows that served as few-shot examples, or that a linear probe was fitted on.

    def include(self, other: "Question") -> None:
        """Add another's blocks and counts to this one's."""
        self.fields = self.fields | other.fields
        self.read_as = other.read_as or self.read_as
        self.decisions += other.decisions
        self.texts += other.texts
        self.unmatched += other.unmatched
        self.unreadable += other.unreadable
        self.errors += other.errors
        self.stale += other.stale
        self.seen += other.seen
        distinct_examples = dict.fromkeys(self.unmatched_examples + other.unmatched_examples)
        self.unmatched_examples = list(distinct_examples)[:MAX_UNMATCHED_EXAMPLES]

    def part(self, is_from_review: bool) -> "Question":
        """Return a copy with only the rows that a review chose or, given False, with only the others."""
        decisions = [block for block in self.decisions if block.is_from_review == is_from_review]
        texts = [block for block in self.texts if block.is_from_review == is_from_review]
        return replace(self, decisions=decisions, texts=texts)

    @property
    def blocks(self) -> list[Decisions | Texts]:
        return [*self.decisions, *self.texts]


Questions = dict[str | None, Question]  # By question id.


class Outcomes(NamedTuple):
    """How sure the model was of each of some decisions, and whether it was correct."""

    confidences: np.ndarray
    is_correct: np.ndarray

    def where(self, mask: np.ndarray) -> "Outcomes":
        return Outcomes(self.confidences[mask], self.is_correct[mask])


def without_review(questions: Questions) -> Questions:
    """Return the questions without the rows that a review chose, since those are no fair sample of all rows."""
    return {question_id: question.part(is_from_review=False) for question_id, question in questions.items()}


def count_of(blocks: Iterable[Decisions | Texts]) -> int:
    """Return the number of rows in all the blocks."""
    return sum(len(block) for block in blocks)


def outcomes_of(blocks: list[Decisions], temperature: float = 1.0) -> Outcomes:
    """Return the outcomes of all the blocks' rows, in their order."""
    confidences = np.concatenate([block.probabilities.confidences(temperature) for block in blocks])
    is_correct = np.concatenate([block.is_correct for block in blocks])
    return Outcomes(confidences, is_correct)
