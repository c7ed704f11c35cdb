"""Holds the rows that have a gold value, in blocks of columns.

A gold value is a row's known right answer. A decision is an answer that is chosen among options. It consists of parts,
each with one chosen option: a multi-label question has a yes/no part per label, and any other question has one part.
A review is a person's labelling of rows that were drawn for it, with a preference for the doubtful ones.

`gold.py` makes these blocks, and metrics, calibration and the report read them. A question's blocks are never joined,
since that would copy them all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchrun.io.schema import Row
from batchrun.quality.decisions import MULTI_LABEL, Probabilities

MAX_UNMATCHED_EXAMPLES = 3
# The type of an array of `Grade`s (`text_grading.py`).
GRADE = np.dtype(
    [("is_correct", "?"), ("f1", "f8"), ("num_samples", "i2"), ("num_correct_samples", "i2"), ("has_answer", "?")]
)


@dataclass(frozen=True)
class Decisions:
    """A block of decisions with one question id, one type and one number of options."""

    question_id: str | None
    rows: pa.Table  # The rows' ids, and any extra columns that the caller needs later, such as `group`.
    option_sets: pa.Array  # The distinct lists of choices.
    option_set_of_row: np.ndarray  # Indices into `option_sets`.
    probabilities: Probabilities
    gold: np.ndarray  # [rows, parts]: the correct options.
    # The option with the best length-normalised score, or -1 for a row without such scores.
    normalized_predictions: np.ndarray | None = None
    # For ordered options such as ratings, the probability-weighted mean. It is NaN for a row without one.
    expected_values: np.ndarray | None = None
    # Whether the rows were labelled because of their low confidence, and no weights make up for that bias.
    is_from_review: bool = False
    # For the rows of a review, [rows, 2]: the probability and the pool of each one's draw, or NaN if they are unknown.
    draws: np.ndarray | None = None
    weights: np.ndarray | None = None  # How much each row counts (see `sampling.py`). None means equally.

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
            draws=_take_if_present(self.draws, indices),
            weights=_take_if_present(self.weights, indices),
        )

    def row(self, index: int) -> Row:
        """Rebuild one result row from the block. Its `type` is None unless the question is multi-label."""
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
    rows: pa.Table  # The rows' ids, and any extra columns that the caller needs later.
    grades: np.ndarray  # Of the type GRADE.
    rule: str | None = None  # The rule by which answers were extracted, or None if whole texts were compared.
    # If no rule was given and all these rows' gold values are numbers, their grades by the last number.
    grades_by_number: np.ndarray | None = None
    field_grades: np.ndarray | None = None  # A `FieldGrade` or None for each row, if any gold value is an object.
    # These three are as in `Decisions`.
    is_from_review: bool = False
    draws: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.grades)

    @property
    def is_correct(self) -> np.ndarray:
        return self.grades["is_correct"]

    def take(self, indices: np.ndarray) -> "Texts":
        return replace(
            self,
            rows=self.rows.take(indices),
            grades=self.grades[indices],
            grades_by_number=_take_if_present(self.grades_by_number, indices),
            field_grades=_take_if_present(self.field_grades, indices),
            draws=_take_if_present(self.draws, indices),
            weights=_take_if_present(self.weights, indices),
        )


@dataclass
class GradedQuestion:
    """The rows of one question id that have a gold value: blocks of those that are judged, and counts of the rest."""

    fields: set[str] = field(default_factory=set)  # The names of the fields that the gold values came from.
    read_as: str | None = None  # How gold values name options, such as "text" or "letter" (`readings.READINGS`).
    decisions: list[Decisions] = field(default_factory=list)
    texts: list[Texts] = field(default_factory=list)
    unmatched: int = 0  # The number of rows whose gold value names no option.
    # The number of unmatched rows whose value is not a placeholder like "n/a". Leaving such rows out biases a metric.
    unreadable: int = 0
    unmatched_examples: list[str] = field(default_factory=list)  # A few of the unmatched values, for messages.
    errors: int = 0  # The number of rows that failed with an error.
    stale: int = 0  # The number of rows whose request has changed in the input since it was answered.
    not_asked: int = 0  # The number of rows in which the question's `if` was false.
    seen: int = 0  # The number of rows that served as few-shot examples, or that a linear probe was fitted on.
    num_answered: int = 0  # The number of the question's answered rows, with or without a gold value.
    has_outgrown_review: bool = False  # Whether its review was drawn from too few of those rows to stand for them.

    def include(self, other: "GradedQuestion") -> None:
        """Add the blocks and counts of `other` to this question, in place."""
        self.fields = self.fields | other.fields
        self.read_as = other.read_as or self.read_as
        self.decisions += other.decisions
        self.texts += other.texts
        self.unmatched += other.unmatched
        self.unreadable += other.unreadable
        self.errors += other.errors
        self.stale += other.stale
        self.not_asked += other.not_asked
        self.seen += other.seen
        self.has_outgrown_review |= other.has_outgrown_review
        distinct_examples = dict.fromkeys(self.unmatched_examples + other.unmatched_examples)
        self.unmatched_examples = list(distinct_examples)[:MAX_UNMATCHED_EXAMPLES]

    def part(self, is_from_review: bool) -> "GradedQuestion":
        """Return a copy with only the rows that a review chose or, given False, with only the others."""
        decisions = [block for block in self.decisions if block.is_from_review == is_from_review]
        texts = [block for block in self.texts if block.is_from_review == is_from_review]
        return replace(self, decisions=decisions, texts=texts)

    @property
    def blocks(self) -> list[Decisions | Texts]:
        return [*self.decisions, *self.texts]


GradedQuestions = dict[str | None, GradedQuestion]  # By question id.


class Outcomes(NamedTuple):
    """The model's confidence in each decision, and whether the decision was correct."""

    confidences: np.ndarray
    is_correct: np.ndarray
    weights: np.ndarray | None = None

    def where(self, mask: np.ndarray) -> "Outcomes":
        return Outcomes(self.confidences[mask], self.is_correct[mask], _take_if_present(self.weights, mask))


def without_review(questions: GradedQuestions) -> GradedQuestions:
    """Return the questions without the rows that a review chose, since those are a biased sample."""
    return {question_id: question.part(is_from_review=False) for question_id, question in questions.items()}


def count_of(blocks: Iterable[Decisions | Texts]) -> int:
    """Return the number of rows in all the blocks."""
    return sum(len(block) for block in blocks)


def weights_of(block: Decisions | Texts) -> np.ndarray:
    """Return how much each of a block's rows counts."""
    return np.ones(len(block)) if block.weights is None else block.weights


def joined_weights(blocks: Sequence[Decisions | Texts]) -> np.ndarray | None:
    """Return the weights of all the blocks' rows, or None if they all count the same."""
    if all(block.weights is None for block in blocks):
        return None
    return np.concatenate([weights_of(block) for block in blocks])


def outcomes_of(blocks: list[Decisions], temperature: float = 1.0) -> Outcomes:
    """Return the outcomes of all the blocks' rows, in their order."""
    confidences = np.concatenate([block.probabilities.confidences(temperature) for block in blocks])
    is_correct = np.concatenate([block.is_correct for block in blocks])
    return Outcomes(confidences, is_correct, joined_weights(blocks))
