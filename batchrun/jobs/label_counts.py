"""Counts each question's labels for the summary, with the strategies that gave them and any reason for review."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from batchrun.core.columns import column_of
from batchrun.io.result_batch import ResultBatch

COLUMNS = ["question_id", "choice", "labels", "strategy", "review_reason", "student"]  # The columns that are counted.
# Beyond these numbers, each row clearly has its own question or its own options, and counting them tells nothing.
_MAX_QUESTIONS = 2000
_MAX_LABELS = 1000
_QUESTIONS_SHOWN = 50
_LABELS_SHOWN = 12
_LABEL_CHARACTERS_SHOWN = 40

_Counts = dict[str, Counter[str]]  # By question id, which is "" for a question that has none.


class LabelCounts:
    """The counts over the rows that have been added."""

    def __init__(self) -> None:
        self._labels: _Counts = defaultdict(Counter)
        self._strategies: _Counts = defaultdict(Counter)
        self._review_reasons: _Counts = defaultdict(Counter)
        self.choices: dict[str, list[str]] = {}  # Each question's fixed choices. The log shows those that no row has.
        self._students: _Counts = defaultdict(Counter)

    @property
    def rows(self) -> dict[str, int]:
        """The number of each question's labels."""
        return {question_id: labels.total() for question_id, labels in self._labels.items()}

    @property
    def student_rows(self) -> dict[str, int]:
        """The number of each question's labels that a student gave."""
        return {question_id: students.total() for question_id, students in self._students.items()}

    def add_results(self, results: ResultBatch) -> None:
        """Add rows that were computed."""
        question_ids = results.requests.question_ids
        columns = results.outcomes.columns
        for name, counts in self._counts_by_column().items():
            if name in columns:
                _add_pairs(counts, question_ids, columns[name])
        for question_id, labels in zip(question_ids, columns.get("labels", ()), strict=False):
            if labels:
                _add_pairs(self._labels, [question_id] * len(labels), labels)

    def add_table(self, rows: pa.Table) -> None:
        """Add stored rows."""
        for name, counts in self._counts_by_column().items():
            _add_columns(counts, rows["question_id"], rows[name])
        labels = column_of(rows, "labels")
        _add_columns(self._labels, rows["question_id"].take(labels.value_parent_indices()), labels.flatten())

    def _counts_by_column(self) -> dict[str, _Counts]:
        return {
            "choice": self._labels,
            "strategy": self._strategies,
            "review_reason": self._review_reasons,
            "student": self._students,
        }

    def as_json(self) -> dict[str, Any]:
        """Return each question's counts, for --json."""
        questions = {}
        for question_id, labels in sorted(self._labels.items()):
            questions[question_id] = {
                "labels": _by_count(labels) if len(labels) <= _MAX_LABELS else None,
                "strategies": _by_count(self._strategies[question_id]),
                "review_reasons": _by_count(self._review_reasons[question_id]),
            }
        return questions

    def lines(self) -> Iterator[str]:
        """Yield the lines for the log. A reason for review is shown for every question that has one."""
        questions = self.as_json()
        for number, (question_id, counts) in enumerate(questions.items()):
            title = f"question '{question_id}'" if question_id else "labels"
            if number < _QUESTIONS_SHOWN:
                labels = counts["labels"]
                unused = [choice for choice in self.choices.get(question_id, ()) if labels and choice not in labels]
                yield f"{title}: {_listed(labels and labels | dict.fromkeys(unused, 0))}"
                for strategy, num_rows in counts["strategies"].items():
                    yield f"  {num_rows:,} rows were asked by {strategy}"
            for reason, num_rows in counts["review_reasons"].items():
                subject = f"rows of question '{question_id}'" if question_id else "rows"
                yield f"warning: {num_rows:,} {subject} are marked as needing review: {reason}"
        if len(questions) > _QUESTIONS_SHOWN:
            yield f"--json has the labels of {len(questions) - _QUESTIONS_SHOWN:,} more questions"


def _add(counts: _Counts, question_id: str | None, value: str, num_rows: int) -> None:
    question_id = question_id or ""
    if question_id in counts or len(counts) < _MAX_QUESTIONS:
        of_question = counts[question_id]
        if value in of_question or len(of_question) <= _MAX_LABELS:
            of_question[value] += num_rows


def _add_pairs(counts: _Counts, question_ids: Sequence[str | None], values: Sequence[str | None]) -> None:
    for (question_id, value), num_rows in Counter(zip(question_ids, values, strict=True)).items():
        if value is not None:
            _add(counts, question_id, value, num_rows)


def _add_columns(counts: _Counts, question_ids: Any, values: Any) -> None:
    if values.null_count == len(values):
        return
    pairs = pa.table({"question_id": question_ids, "value": values}).filter(values.is_valid())
    for pair in pairs.group_by(["question_id", "value"], use_threads=False).aggregate([([], "count_all")]).to_pylist():
        _add(counts, pair["question_id"], pair["value"], pair["count_all"])


def _by_count(counts: Counter[str]) -> dict[str, int]:
    """Return the counts with the largest first, in an order that does not depend on that of the rows."""
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _listed(labels: dict[str, int] | None) -> str:
    if labels is None:
        return f"over {_MAX_LABELS:,} different labels"
    items = [f"{label[:_LABEL_CHARACTERS_SHOWN]} {num_rows:,}" for label, num_rows in labels.items()]
    if len(items) > _LABELS_SHOWN:
        items[_LABELS_SHOWN:] = [f"and {len(items) - _LABELS_SHOWN:,} more labels"]
    return ", ".join(items)
