"""Gathers what the HTML report needs in one pass over a job's results: counts, and the few rows that it lists.

A decision is an answer that is chosen among options, and a gold label is a row's known right answer.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import column_of, has_value, is_filled
from batchrun.core.requests import NOT_ASKED
from batchrun.core.values import LETTERS
from batchrun.io.schema import Row
from batchrun.quality import decisions
from batchrun.quality.calibration import Corrections
from batchrun.quality.decisions import Probabilities
from batchrun.quality.gold import STALE
from batchrun.quality.graded import GradedQuestions

# Stop counting a question's labels at this many distinct ones. By then each row clearly has its own options.
MAX_LABELS_COUNTED = 100_000
_MAX_ROWS_LISTED = 25
_MESSAGES_PER_ERROR_CODE = 5
_LISTED_COLUMNS = ["id", "question_id", "type", "choices", "probabilities"]


class ListedRow(NamedTuple):
    """A decision that the report lists, because it has a low confidence or disagrees with its gold label."""

    row: Row
    confidence: float
    gold: list[str] | None = None  # The gold labels.

    @property
    def key(self) -> tuple[str, str | None]:
        return self.row["id"], self.row["question_id"]


@dataclass
class Tally:
    """Counts of a job's result rows. They are filled in as the caller iterates over `count_while_iterating(tables)`."""

    corrections: Corrections  # Holds each question's calibrated temperature and review threshold.
    num_rows: int = 0
    num_not_asked: int = 0  # The number of rows whose question has an `if` that was false.
    num_for_review: int = 0  # The number of decisions whose confidence is below their review threshold.
    # The next three are keyed by question id. Predictions are counted by label, and also by their option's letter.
    label_counts: dict[str | None, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    letter_counts: dict[str | None, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    decision_counts: Counter[str | None] = field(default_factory=Counter)
    # This counts the generated texts by the reason why they ended.
    finish_reasons: Counter[str] = field(default_factory=Counter)
    # The next two are keyed by error code. Only the first few messages of each code are kept.
    error_counts: Counter[str] = field(default_factory=Counter)
    error_messages: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # This counts the rows by fingerprint, which is the hash that identifies the engine that answered them.
    fingerprints: Counter[str] = field(default_factory=Counter)
    # These are the least confident decisions so far, the lowest first.
    least_certain: list[ListedRow] = field(default_factory=list)

    def count_while_iterating(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Count each table and yield it unchanged, so that counting and grading need only one pass over the results."""
        for table in tables:
            self.num_rows += len(table)
            self.fingerprints.update(dict(_value_counts(table["fingerprint"])))
            self._count_errors(table)
            self.num_not_asked += int(has_value(table["status"], NOT_ASKED).sum())
            is_answered = has_value(table["status"], "ok")
            is_generation = is_answered & has_value(table["kind"], "generation")
            self.finish_reasons.update(dict(_value_counts(table["finish_reason"].filter(is_generation))))
            for rows, probabilities in decisions.probabilities_in(table, is_answered):
                self._count_predictions(table, rows, probabilities)
                self._count_confidences(table, rows, probabilities)
            yield table

    def _count_errors(self, table: pa.Table) -> None:
        num_stale = int(has_value(table["status"], STALE).sum())
        if num_stale:
            self.error_counts[STALE] += num_stale
            self.error_messages[STALE] = ["These rows answer what the manifest no longer asks, and are not counted."]
        errors = table.select(["error_code", "error"]).filter(has_value(table["status"], "error"))
        for code, num_rows in _value_counts(errors["error_code"]):
            num_wanted = max(_MESSAGES_PER_ERROR_CODE - self.error_counts[code], 0)
            messages = errors["error"].filter(has_value(errors["error_code"], code))
            self.error_messages[code] += messages[:num_wanted].to_pylist()
            self.error_counts[code] += num_rows

    def _count_predictions(self, table: pa.Table, rows: np.ndarray, probabilities: Probabilities) -> None:
        question_ids = column_of(table, "question_id").take(rows)
        self.decision_counts.update(dict(_value_counts(question_ids)))

        predicted = decisions.labels_in(table, rows, probabilities)
        question_of_label = question_ids.take(pc.list_parent_indices(predicted))
        for question_id, label, num_rows in _value_counts(question_of_label, predicted.values):
            if len(self.label_counts[question_id]) < MAX_LABELS_COUNTED:
                self.label_counts[question_id][label] += num_rows
        has_no_label = decisions.lengths_of(predicted) == 0  # Only a multi-label row can predict no label.
        for question_id, num_rows in _value_counts(question_ids.filter(has_no_label)):
            self.label_counts[question_id]["(none)"] += num_rows

        options = column_of(table, "choice_index").take(rows)
        num_options = probabilities.values.shape[1]
        has_letter = is_filled(options) & (num_options <= len(LETTERS))
        for question_id, option, num_rows in _value_counts(question_ids.filter(has_letter), options.filter(has_letter)):
            self.letter_counts[question_id][f"option {LETTERS[option]}"] += num_rows

    def _count_confidences(self, table: pa.Table, rows: np.ndarray, probabilities: Probabilities) -> None:
        """Count the rows that need review, and keep the least certain ones so far."""
        question_ids = column_of(table, "question_id").take(rows)
        temperatures, thresholds = self.corrections.temperatures_and_thresholds(question_ids)
        confidences = probabilities.confidences(temperatures)
        is_doubted = np.isnan(thresholds) & decisions.is_filled_in(table, "review_reason", rows)
        self.num_for_review += int(((confidences < thresholds) | is_doubted).sum())

        lowest = _first_by_confidence(confidences, column_of(table, "id").take(rows), "ascending")
        lowest_rows = table.select(_LISTED_COLUMNS).take(rows[lowest]).to_pylist()
        for row, confidence in zip(lowest_rows, confidences[lowest].tolist(), strict=True):
            self.least_certain.append(ListedRow(row, confidence))
        self.least_certain.sort(key=_uncertainty_key, reverse=True)
        del self.least_certain[_MAX_ROWS_LISTED:]

    def temperature_of(self, question_id: str | None) -> float:
        fit = self.corrections.fits.get(question_id)
        return 1.0 if fit is None else fit.temperature

    def doubts(self, questions: GradedQuestions) -> list[ListedRow]:
        """Return the least certain rows, with their gold labels where they have any."""
        request_ids = pa.array([listed.row["id"] for listed in self.least_certain], pa.string())
        question_ids = {listed.row["question_id"] for listed in self.least_certain}
        gold_labels = {}
        for question_id in question_ids & questions.keys():
            for block in questions[question_id].decisions:
                is_listed = pc.is_in(block.rows["id"], request_ids).to_numpy()
                for index in np.flatnonzero(is_listed).tolist():
                    row = block.row(index)
                    gold_labels[row["id"], question_id] = decisions.labels(row, block.gold[index])
        return [listed._replace(gold=gold_labels.get(listed.key)) for listed in self.least_certain]

    def disputes(self, questions: GradedQuestions) -> list[ListedRow]:
        """Return the rows on which the model most confidently disagrees with the gold label."""
        disputed: list[ListedRow] = []
        blocks = [block for question in questions.values() for block in question.decisions]
        for block in blocks:
            confidences = block.probabilities.confidences(self.temperature_of(block.question_id))
            # Once the list is full, a row can enter it only by being at least as confident as its last entry.
            min_confidence = disputed[-1].confidence if len(disputed) == _MAX_ROWS_LISTED else 0
            wrong_rows = np.flatnonzero(~block.is_correct & (confidences >= min_confidence))
            if not len(wrong_rows):
                continue
            wrong_ids = block.rows["id"].take(wrong_rows)
            most_confident = _first_by_confidence(confidences[wrong_rows], wrong_ids, "descending")
            for index in wrong_rows[most_confident].tolist():
                row = block.row(index)
                gold_labels = decisions.labels(row, block.gold[index])
                disputed.append(ListedRow(row, float(confidences[index]), gold=gold_labels))
            disputed.sort(key=lambda listed: (listed.confidence, listed.row["id"]), reverse=True)
            del disputed[_MAX_ROWS_LISTED:]
        return disputed


def _uncertainty_key(listed: ListedRow) -> tuple[float, str, str]:
    """Return a sort key that is greatest for the least certain row. The ids break ties."""
    return -listed.confidence, listed.row["id"], listed.row["question_id"] or ""


def _value_counts(*columns: pa.Array | pa.ChunkedArray) -> Iterator[tuple[Any, ...]]:
    """Yield a tuple for each combination of the columns' values: those values, and then how often they occur."""
    names = [str(index) for index in range(len(columns))]
    groups = pa.table(list(columns), names).group_by(names, use_threads=False)
    counts = groups.aggregate([([], "count_all")])
    result_columns = [counts[name].to_pylist() for name in (*names, "count_all")]
    return zip(*result_columns, strict=True)


def _first_by_confidence(confidences: np.ndarray, request_ids: pa.Array | pa.ChunkedArray, order: str) -> list[int]:
    """Return the indices of the first `_MAX_ROWS_LISTED` rows by "ascending" or "descending" confidence."""
    table = pa.table({"confidence": confidences, "id": request_ids})
    sort_keys = [("confidence", order), ("id", "descending")]
    return pc.select_k_unstable(table, _MAX_ROWS_LISTED, sort_keys).to_pylist()
