"""Collects the rows that have a value in one gold field, table by table, and grades them when all have been seen.

`gold.py` decides which field that is. A gold value is a row's known right answer. A reading is one way to interpret it
as an option, such as by the option's text or by its position. A reading "explains" a value if it maps it to an option.

Generated texts are graded immediately. Decisions (choices among options) are held as `PendingGold` blocks until all
rows have been seen, because only then can the reading be chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, distinct, grouped, has_value
from batchrun.core.extraction import NUMBER, WHOLE_TEXT
from batchrun.core.kinds import DECISION, GENERATION
from batchrun.core.requests import GOLD, NOT_ASKED
from batchrun.io.schema import Row
from batchrun.quality import ties
from batchrun.quality.decisions import MULTI_LABEL, Probabilities, lengths_of, matrix_of
from batchrun.quality.graded import GRADE, Decisions, GradedQuestion, GradedQuestions, Texts
from batchrun.quality.json_fields import grade_fields
from batchrun.quality.pending_gold import Case, PendingGold, apply_reading, pending_gold_of
from batchrun.quality.text_grading import grade_answers, grade_whole_texts, is_number, samples_in

STALE = "stale"  # The status of a result whose request has since changed in the manifest (the input file).
REVIEWED = "_reviewed"  # The field under which the values of reviews and of gold files are collected.
# These are not input columns. For each question they stand for its own gold column in the task, or its review column.
_INTERNAL_FIELDS = (GOLD, REVIEWED)
# The columns that are copied into the graded blocks, if the table has them. `evaluation.py` adds "group", and
# `labelled.py` adds "place" and "gold". "gold" is filled in here with a generation's gold value, as JSON.
_KEPT_COLUMNS = ("id", "group", "place", "gold")
_MAX_DISTINCT_VALUES = 1000  # Stop adding to `FieldRows.distinct_values` once it has this many entries.


class GoldCell(NamedTuple):
    """The candidate gold values of one row, and what is needed to interpret them."""

    values: Row  # The non-empty values by field name. A task's gold field is included even when empty, as None.
    is_seen: bool  # The row is a few-shot example, or a linear probe was fitted on it.
    option_labels: list[str]  # The row's own names for its options.
    is_from_review: bool  # A review gave it a value, and no other gold file did.
    draw: tuple[float, float] | None = None  # The probability with which that review drew it, and from how many rows.


class QuestionTable(NamedTuple):
    """One table's rows of one question, with their gold cells."""

    question_id: str | None
    table: pa.Table
    cells: list[GoldCell]  # The distinct cells of these rows.
    cell_of_row: np.ndarray  # Indices into `cells`.

    def kept_columns(self, rows: np.ndarray) -> pa.Table:
        names = [name for name in _KEPT_COLUMNS if name in self.table.schema.names]
        return self.table.select(names).take(rows)

    def draws(self, rows: np.ndarray) -> np.ndarray:
        """Return the `draws` of a block of these rows, which are from a review."""
        by_cell = np.array([cell.draw or (np.nan, np.nan) for cell in self.cells])
        return by_cell[self.cell_of_row[rows]]


@dataclass
class FieldRows:
    """The rows of one question that have a value in one field, which may turn out to be its gold field."""

    name: str  # The name of the field.
    read_as: str | None  # The reading that the user has asked for.
    earlier_rules: bool  # Whether to interpret values as releases up to 0.3 did.
    rule: str | None = None  # How the user wants the answer to be extracted from a generation.
    # The graded generations, and counts of rows left out.
    question: GradedQuestion = field(default_factory=GradedQuestion)
    pending: list[PendingGold] = field(default_factory=list)  # The decisions, which wait for a reading to be chosen.
    distinct_values: set[str] = field(default_factory=set)  # Used to find questions that have the same gold values.

    @property
    def cases(self) -> list[ties.CaseOptions]:
        """For each block, its distinct pairs of gold value and options, interpreted in every reading."""
        return [block.cases for block in self.pending]

    def num_explained(self) -> int:
        """Return the number of decisions whose value names an option, in the best reading."""
        return ties.num_explained(self.cases, ties.best_readings(self.cases)[0])

    def is_fully_explained(self) -> bool:
        return self.num_explained() == sum(len(block.decisions) for block in self.pending)

    def add(self, source: QuestionTable, has_gold: np.ndarray, is_from_review: bool) -> None:
        """Add the rows of a table for which `has_gold` is true."""
        table = source.table
        is_decision = has_value(table["kind"], DECISION)
        # A vector or a likelihood is neither right nor wrong.
        has_gold = has_gold & (is_decision | has_value(table["kind"], GENERATION))
        is_answered = has_gold & has_value(table["status"], "ok")
        is_seen = np.array([cell.is_seen for cell in source.cells])[source.cell_of_row]

        shown_name = self.name.removeprefix("_") if self.name in _INTERNAL_FIELDS else self.name
        self.question.fields.add(shown_name)
        self.question.errors += int((has_gold & has_value(table["status"], "error")).sum())
        self.question.stale += int((has_gold & has_value(table["status"], STALE)).sum())
        self.question.not_asked += int((has_gold & has_value(table["status"], NOT_ASKED)).sum())
        self.question.seen += int((is_answered & is_seen).sum())

        if len(self.distinct_values) < _MAX_DISTINCT_VALUES:
            for index in np.unique(source.cell_of_row[has_gold])[:_MAX_DISTINCT_VALUES]:
                self.distinct_values.add(str(source.cells[index].values[self.name]))

        text_rows = np.flatnonzero(is_answered & ~is_seen & ~is_decision)
        if len(text_rows):
            self.question.texts.append(self._judge_texts(source, text_rows, is_from_review))

        # Seen rows (see `GoldCell.is_seen`) are never graded, but their values still help to choose the reading.
        decision_rows = np.flatnonzero(is_answered & is_decision)
        self._add_decisions(source, decision_rows, is_seen, is_from_review)

    def _add_decisions(
        self, source: QuestionTable, decision_rows: np.ndarray, is_seen: np.ndarray, is_from_review: bool
    ) -> None:
        """Add these rows to `pending`, in blocks with one type and one number of options. Seen rows are kept apart."""
        table = source.table
        num_options = lengths_of(column_of(table, "choices"))
        is_multi_label = has_value(table["type"], MULTI_LABEL)
        for group in grouped(num_options[decision_rows], is_multi_label[decision_rows], is_seen[decision_rows]):
            rows = decision_rows[group]
            block = _decisions_without_gold(
                source,
                rows,
                num_options=int(num_options[rows[0]]),
                is_multi_label=bool(is_multi_label[rows[0]]),
                is_from_review=is_from_review,
            )
            self.pending.append(self._try_all_readings(source, rows, block, is_evaluated=not is_seen[rows[0]]))

    def _judge_texts(self, source: QuestionTable, rows: np.ndarray, is_from_review: bool) -> Texts:
        """Compare these rows' generations with their gold values."""
        cell_of_row = source.cell_of_row[rows]
        gold_of_cell = {}
        for index in np.unique(cell_of_row).tolist():
            gold_of_cell[index] = msgspec.json.encode(source.cells[index].values[self.name])
        encoded_golds = [gold_of_cell[index] for index in cell_of_row.tolist()]
        samples = samples_in(source.table, rows)
        kept = source.kept_columns(rows)
        if "gold" in kept.schema.names:
            kept = kept.drop_columns("gold").append_column("gold", pa.array(encoded_golds))

        def grades_by(rule: str | None) -> np.ndarray:
            grade = grade_whole_texts if rule in (None, WHOLE_TEXT) else partial(grade_answers, rule=rule)
            return np.array(list(map(grade, samples, encoded_golds)), GRADE)

        may_be_numeric = self.rule is None and all(map(is_number, set(gold_of_cell.values())))
        field_grades = None
        if any(b"{" in gold for gold in gold_of_cell.values()):
            golds = [source.cells[index].values[self.name] for index in cell_of_row.tolist()]
            first_texts = [texts[0] for texts in samples]
            field_grades = np.fromiter(map(grade_fields, first_texts, golds), object, len(rows))
        return Texts(
            question_id=source.question_id,
            rows=kept,
            grades=grades_by(self.rule),
            rule=None if self.rule == WHOLE_TEXT else self.rule,
            grades_by_number=grades_by(NUMBER) if may_be_numeric else None,
            field_grades=field_grades,
            is_from_review=is_from_review,
            draws=source.draws(rows) if is_from_review else None,
        )

    def _try_all_readings(
        self, source: QuestionTable, rows: np.ndarray, block: Decisions, is_evaluated: bool
    ) -> PendingGold:
        """Try every reading on each distinct pair of a gold cell and an option set among a block's rows."""
        cell_of_row = source.cell_of_row[rows]
        first_rows, case_of_row = distinct(cell_of_row, block.option_set_of_row)
        cell_of_case = cell_of_row[first_rows].tolist()
        option_set_of_case = block.option_set_of_row[first_rows].tolist()
        cases = []
        for cell_index, option_set in zip(cell_of_case, option_set_of_case, strict=True):
            cell = source.cells[cell_index]
            cases.append(Case(cell.values[self.name], cell.option_labels, option_set))
        return pending_gold_of(
            block,
            cases,
            case_of_row=_in_smallest_dtype(case_of_row),
            is_evaluated=is_evaluated,
            read_as=self.read_as,
            earlier_rules=self.earlier_rules,
        )


def _in_smallest_dtype(indices: np.ndarray) -> np.ndarray:
    """Return indices in the smallest type that holds them. They are kept for every row, and most fit in a byte."""
    return indices.astype(np.min_scalar_type(int(indices.max())))


def _decisions_without_gold(
    source: QuestionTable, rows: np.ndarray, num_options: int, is_multi_label: bool, is_from_review: bool
) -> Decisions:
    """Copy what the metrics need of these rows into a block, whose gold options are still empty."""
    table = source.table
    choices = column_of(table, "choices").take(rows)
    first_rows, option_set_of_row = distinct(codes_of(choices))

    # Requests that have not been answered, as in `labelled.py`, have no probabilities.
    probability_lists = column_of(table, "probabilities")
    has_probabilities = probability_lists.null_count < len(probability_lists)
    probabilities = matrix_of(probability_lists, rows, width=num_options if has_probabilities else 0)

    # The two optional columns stay None unless some row has a value, which saves their memory.
    normalized_predictions = None
    normalized_scores = column_of(table, "normalized_scores")
    is_scored = lengths_of(normalized_scores)[rows] > 0
    if is_scored.any():
        normalized_predictions = np.full(len(rows), -1, np.int16)  # -1 marks a row without normalised scores.
        normalized_predictions[is_scored] = matrix_of(normalized_scores, rows[is_scored], num_options).argmax(axis=1)

    expected_values = None
    expected_column = column_of(table, "expected_value").take(rows)
    if expected_column.null_count < len(expected_column):
        expected_values = expected_column.to_numpy(zero_copy_only=False)

    return Decisions(
        question_id=source.question_id,
        rows=source.kept_columns(rows),
        option_sets=choices.take(first_rows),
        option_set_of_row=_in_smallest_dtype(option_set_of_row),
        probabilities=Probabilities(probabilities, is_multi_label),
        gold=np.zeros((len(rows), 0)),  # `apply_reading` fills this in once the reading is known.
        normalized_predictions=normalized_predictions,
        expected_values=expected_values,
        is_from_review=is_from_review,
        draws=source.draws(rows) if is_from_review else None,
    )


def read_field(
    name: str,
    by_question: dict[str | None, FieldRows],
    is_named: bool,
    read_as: str | None,
    preferred: Sequence[str],
) -> GradedQuestions:
    """Choose a reading for each question whose gold field has this name, and return the questions' graded rows.

    `is_named` says whether the user has named gold fields. `read_as` and `preferred` go to `ties.choose_reading`.
    """
    is_input_column = name not in _INTERNAL_FIELDS
    is_guessed = is_input_column and not is_named
    if is_guessed:
        by_question = _without_unrelated_questions(by_question)
    explained = [rows for rows in by_question.values() if rows.num_explained()]
    # Questions that share an input column probably share its reading, so their best readings can break a tie.
    sibling_readings: list[tuple[str, ...]] = []
    if is_input_column:
        sibling_readings = list({tuple(ties.best_readings(rows.cases)) for rows in explained})

    questions: GradedQuestions = {}
    for question_id, rows in by_question.items():
        questions[question_id] = rows.question
        if not rows.pending:
            continue
        subject = f"the gold values of the question '{question_id}'" if question_id else "the gold values"
        reading = ties.choose_reading(
            rows.cases, read_as=read_as, preferred=preferred, sibling_readings=sibling_readings, subject=subject
        )
        rows.question.include(apply_reading(rows.pending, reading))
        if is_guessed and not explained:
            # The column was guessed from its name but holds something else, so do not report its values as errors.
            rows.question.unreadable = 0
    return questions


def _without_unrelated_questions(by_question: dict[str | None, FieldRows]) -> dict[str | None, FieldRows]:
    """Drop the questions for which a guessed gold column really belongs to another question.

    For example, a table has one `label` column with sentiments, and is asked for both sentiment and topic. The topic
    question is dropped: it cannot explain all the values, while another question (an "owner") with the same values can.
    A text question counts as an owner of any values, so it only displaces questions that explain none of them.
    """
    owners = {question_id: rows for question_id, rows in by_question.items() if rows.is_fully_explained()}
    values_of_decisions = {frozenset(rows.distinct_values) for rows in owners.values() if rows.pending}
    values_of_texts = {frozenset(rows.distinct_values) for rows in owners.values() if rows.question.texts}
    kept = {}
    for question_id, rows in by_question.items():
        values = frozenset(rows.distinct_values)
        belongs_to_another = values in values_of_decisions or (values in values_of_texts and not rows.num_explained())
        if question_id in owners or not belongs_to_another:
            kept[question_id] = rows
    return kept
