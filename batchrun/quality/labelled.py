"""Pairs unanswered requests with their gold values (known right answers), for few-shot examples and for tuning.

A request is either a decision, which chooses among options, or a generation of text.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.io.schema import SCHEMA, Row
from batchrun.quality.gold import GoldReader
from batchrun.quality.graded import GradedQuestion

# `GoldReader` reads tables of results. So the requests are put into such a table, with the answer columns left null.
_REQUEST_COLUMNS = ("id", "question_id", "kind", "status", "metadata", "type", "choices")
_ANSWER_COLUMNS = ("text", "probabilities", "normalized_scores", "expected_value")
_SCHEMA = pa.schema(
    [
        *(SCHEMA.field(name) for name in (*_REQUEST_COLUMNS, *_ANSWER_COLUMNS)),
        ("place", pa.int64()),  # The request's index among those that have a gold field.
        ("gold", pa.null()),  # `GoldReader` fills this in with each generation's gold value, as JSON.
    ]
)


class Graded(NamedTuple):
    """A request's row, and its gold value."""

    row: Row
    # For a generation, this is the value as it was given. For a decision, it is an array with the index of the correct
    # option or, if the question is multi-label, with 0 (yes) or 1 (no) for each label.
    gold: Any

    @property
    def key(self) -> tuple[str, str | None]:
        return self.row["id"], self.row["question_id"]


@dataclass(frozen=True)
class Labelled:
    """One question's requests with gold values, in the order of its rows."""

    decisions: tuple[Graded, ...] = ()
    texts: tuple[Graded, ...] = ()
    question: GradedQuestion = field(
        default_factory=GradedQuestion
    )  # Holds the counts of unusable rows, such as `unmatched`.


def labelled(gold: GoldReader, requests: Iterable[Row]) -> dict[str | None, Labelled]:
    """Return the requests that have a gold value, by question id."""
    rows = [row for row in requests if gold.has_field(row)]
    table_rows = []
    for index, row in enumerate(rows):
        table_rows.append({name: row[name] for name in _REQUEST_COLUMNS} | {"place": index})
    questions = gold.questions([pa.Table.from_pylist(table_rows, _SCHEMA)])
    return {question_id: _labelled_of(question, rows) for question_id, question in questions.items()}


def _labelled_of(question: GradedQuestion, rows: list[Row]) -> Labelled:
    """Pair each of a question's gold values with its request, which the `place` column locates in `rows`."""
    gold_options: dict[int, np.ndarray] = {}
    for decisions in question.decisions:
        indices = decisions.rows["place"].to_pylist()
        gold_options.update(zip(indices, decisions.gold.astype(np.int64), strict=True))
    gold_texts = {}
    for texts in question.texts:
        for row in texts.rows.to_pylist():
            gold_texts[row["place"]] = msgspec.json.decode(row["gold"])
    return Labelled(_in_row_order(gold_options, rows), _in_row_order(gold_texts, rows), question)


def _in_row_order(gold_by_index: dict[int, Any], rows: list[Row]) -> tuple[Graded, ...]:
    return tuple(Graded(rows[index], gold_by_index[index]) for index in sorted(gold_by_index))
