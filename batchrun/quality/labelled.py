"""Pairs unanswered requests with their gold values (known right answers), for few-shot examples and for tuning.

A request is either a decision, which chooses among options, or a generation of text.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.io.schema import SCHEMA, Row
from batchrun.quality.gold import GoldReader
from batchrun.quality.graded import GradedQuestion, weights_of

# `GoldReader` reads tables of results. So the requests are put into such a table, with the answer columns left null.
_REQUEST_COLUMNS = ("id", "question_id", "kind", "status", "metadata", "type", "choices")
_ANSWER_COLUMNS = ("text", "samples", "probabilities", "normalized_scores", "expected_value")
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
    weight: float = 1.0  # How much the row counts, which differs from 1 if a review drew some of the rows.

    @property
    def key(self) -> tuple[str, str | None]:
        return self.row["id"], self.row["question_id"]


@dataclass(frozen=True)
class Labelled:
    """One question's requests with gold values, in the order of its rows."""

    decisions: tuple[Graded, ...] = ()
    texts: tuple[Graded, ...] = ()
    # This holds the counts of unusable rows, such as `unmatched`.
    question: GradedQuestion = field(default_factory=GradedQuestion)


def labelled(gold: GoldReader, requests: Iterable[Row]) -> dict[str | None, Labelled]:
    """Return the requests that have a gold value, by question id."""
    rows = []
    num_omitted = Counter[str | None]()
    for row in requests:
        if gold.has_field(row):
            rows.append(row)
        elif row["status"] == "ok":
            num_omitted[row["question_id"]] += 1
    table_rows = []
    for index, row in enumerate(rows):
        table_rows.append({name: row[name] for name in _REQUEST_COLUMNS} | {"place": index})
    questions = gold.questions([pa.Table.from_pylist(table_rows, _SCHEMA)], num_omitted)
    return {question_id: _labelled_of(question, rows) for question_id, question in questions.items()}


def _labelled_of(question: GradedQuestion, rows: list[Row]) -> Labelled:
    """Pair each of a question's gold values with its request, which the `place` column locates in `rows`."""
    decisions: dict[int, Graded] = {}
    for block in question.decisions:
        places = block.rows["place"].to_pylist()
        for place, options, weight in zip(places, block.gold.astype(np.int64), weights_of(block), strict=True):
            decisions[place] = Graded(rows[place], options, float(weight))
    texts: dict[int, Graded] = {}
    for text_block in question.texts:
        for row in text_block.rows.to_pylist():
            texts[row["place"]] = Graded(rows[row["place"]], msgspec.json.decode(row["gold"]))
    return Labelled(_in_row_order(decisions), _in_row_order(texts), question)


def _in_row_order(by_place: dict[int, Graded]) -> tuple[Graded, ...]:
    return tuple(by_place[place] for place in sorted(by_place))
