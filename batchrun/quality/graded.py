"""Rows that have a gold value, in blocks of columns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from batchrun.io.schema import Row
from batchrun.quality.beliefs import MULTI_LABEL, Beliefs


@dataclass(frozen=True)
class Decisions:
    """Of one question and type, with as many options each."""

    question_id: str | None
    rows: pa.Table  # Their ids, and what else the caller wants of them.
    option_sets: pa.Array  # Lists of choices.
    set_of: np.ndarray
    beliefs: Beliefs
    gold: np.ndarray  # [rows, parts]: the right options.
    normalized_picks: np.ndarray | None = None  # -1 for a row without normalised scores.
    expected_values: np.ndarray | None = None  # NaN for a row without one.
    is_from_review: bool = False  # The rows have gold values because the model doubted them, so they are no sample.

    def __len__(self) -> int:
        return len(self.gold)

    @property
    def is_right(self) -> np.ndarray:
        return (self.beliefs.picks() == self.gold).all(1)

    def take(self, at: np.ndarray) -> "Decisions":
        picks, values = (x if x is None else x[at] for x in (self.normalized_picks, self.expected_values))
        own = self.set_of[at], self.beliefs.take(at), self.gold[at], picks, values
        return Decisions(self.question_id, self.rows.take(at), self.option_sets, *own, self.is_from_review)

    def row(self, at: int) -> Row:
        """As much of a stored row as it holds."""
        return {
            "id": self.rows["id"][at].as_py(),
            "question_id": self.question_id,
            "type": MULTI_LABEL if self.beliefs.is_multi_label else None,
            "choices": self.option_sets[int(self.set_of[at])].as_py(),
            "probabilities": self.beliefs.shares[at].tolist(),
        }


@dataclass(frozen=True)
class Texts:
    """Generations of one question."""

    question_id: str | None
    rows: pa.Table
    is_right: np.ndarray  # Whether it matches exactly.
    f1: np.ndarray
    is_from_review: bool = False

    def __len__(self) -> int:
        return len(self.f1)

    def take(self, at: np.ndarray) -> "Texts":
        return replace(self, rows=self.rows.take(at), is_right=self.is_right[at], f1=self.f1[at])


@dataclass
class Question:
    """The rows of one question id that have a gold value."""

    fields: set[str] = field(default_factory=set)
    read_as: str | None = None
    decisions: list[Decisions] = field(default_factory=list)
    texts: list[Texts] = field(default_factory=list)
    unmatched: int = 0  # Gold values that name no option.
    unreadable: int = 0  # Those of them that do not just stand for a missing value. Leaving them out biases a figure.
    unmatched_examples: list[str] = field(default_factory=list)
    errors: int = 0
    stale: int = 0  # Answers to what the manifest no longer asks.
    seen: int = 0  # Rows whose gold values the model was shown, or a head was fitted on.

    def include(self, other: "Question") -> None:
        self.fields, self.read_as = self.fields | other.fields, other.read_as or self.read_as
        self.unmatched_examples = list(dict.fromkeys(self.unmatched_examples + other.unmatched_examples))[:3]
        for name in ("decisions", "texts", "unmatched", "unreadable", "errors", "stale", "seen"):
            total = getattr(self, name)
            total += getattr(other, name)
            setattr(self, name, total)

    def part(self, is_from_review: bool) -> "Question":
        """Return the rows that a review chose, or else the others."""
        decisions = [block for block in self.decisions if block.is_from_review == is_from_review]
        texts = [block for block in self.texts if block.is_from_review == is_from_review]
        return replace(self, decisions=decisions, texts=texts)

    @property
    def blocks(self) -> list[Decisions | Texts]:
        return [*self.decisions, *self.texts]


Questions = dict[str | None, Question]


def without_review(questions: Questions) -> Questions:
    """Return the gold rows that can stand for all rows."""
    return {name: question.part(is_from_review=False) for name, question in questions.items()}


def count_of(blocks: Iterable[Decisions | Texts]) -> int:
    return sum(map(len, blocks))


def outcomes_of(blocks: list[Decisions], temperature: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """The rows' confidences, and whether they are right."""
    confidences = np.concatenate([each.beliefs.confidences(temperature) for each in blocks])
    return confidences, np.concatenate([each.is_right for each in blocks])
