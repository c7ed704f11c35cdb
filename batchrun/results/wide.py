"""Builds the wide table, with one row for each record of the manifest: its own columns, and some for each question.

It is made in two passes, since the results may be larger than memory. The first turns the stored rows into cells
(`wide_cells.py`), and sorts these into the manifest's order. The second reads the manifest again, and joins each batch
of its records with their cells (`wide_questions.py`).

A cell is one value that an answer adds to the table, such as its label or its confidence. A form is the way in which a
question is asked, as far as that decides its columns.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from batchrun.core.columns import grouped
from batchrun.core.errors import Refusal
from batchrun.io.tables import Cursor, Sorter, in_batches
from batchrun.jobs.plan import plan_as_last_run
from batchrun.manifests.catalogue import MOST_QUESTIONS
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.table import OwnColumns
from batchrun.quality.calibration import Corrections
from batchrun.results.results import Results
from batchrun.results.samples import SampleTable, WideBatch
from batchrun.results.wide_cells import SOURCE_COLUMNS, cells_of, unanswered_cells
from batchrun.results.wide_questions import QuestionColumns, name_columns

# A batch has about this many cells, within these bounds on its rows.
_CELLS_AT_ONCE = 1 << 20
_MIN_ROWS_AT_ONCE = 256
_MAX_ROWS_AT_ONCE = 1 << 16

# A question has these cells if any of its answers does. Its form does not tell.
_CELLS_SHOWN_BY_ANSWERS = ("reasoning", "samples_reasoning", "samples")


class OtherAnswers(Protocol):
    """Answers from another output, which replace some of this one's. `overlay.py` provides them."""

    question_ids: set[str | None]

    def applied(self, table: pa.Table) -> pa.Table:
        """Return these stored rows, with the other answers in place."""


class WideTable:
    """The user's table with its answers. A row that a task's `where` left out is there too, with nulls."""

    def __init__(
        self,
        results: Results,
        index: ManifestIndex,
        on_mismatch: str,
        corrections: Corrections,
        scratch: Path | None,
        overlay: OtherAnswers | None = None,
    ) -> None:
        """Read and sort the stored rows, after which the columns are known. `scratch` is a folder for sorting."""
        if not index.questions.is_whole:
            raise Refusal(f"--wide would have columns for over {MOST_QUESTIONS:,} question ids; export without it")
        self._index = index
        self._corrections = corrections
        self._overlay = overlay
        # By their numbers in the index.
        self._questions = [QuestionColumns(question_id, forms) for question_id, forms in index.questions.forms()]
        self._questions_by_id = {question.question_id: question for question in self._questions}
        for question in self._questions:
            if question.question_id in corrections.fits:
                question.cell_names.add("needs_review")
            if overlay and question.question_id in overlay.question_ids:
                question.cell_names.add("answered_by")
                question.has_other_schemas = True

        ranks = self._match_with_stored_rows(results, on_mismatch)
        self._sorter = Sorter(len(index.entries), results.stored.size, scratch)
        self._sort_cells(results, ranks)

        self._users_columns = OwnColumns(index.manifest)
        users_schema = self._users_columns.schema
        self.added = name_columns(self._questions, users_schema.names)  # The columns that hold the answers.
        self.schema = pa.schema([*users_schema, *self.added], users_schema.metadata)

    def tables(self) -> Iterator[pa.Table]:
        """Return the table in batches. It can be gone through only once."""
        return (batch.table for batch in self._batches(with_ids=False))

    def by_sample(self) -> tuple[pa.Schema, Iterator[pa.Table]]:
        """Return the table with one row for each sample, in place of `schema` and `tables`."""
        list_columns = {}
        for question in self._questions:
            list_columns.update(question.sample_lists())
        samples = SampleTable(self.schema, list_columns)
        return samples.schema, samples.tables(self._batches(with_ids=True))

    def columns_of(self, question_id: str | None) -> dict[Any, str]:
        """Return the names of a question's columns, by what they hold, such as "label" or a property's path."""
        return self._questions_by_id[question_id].names

    def _match_with_stored_rows(self, results: Results, on_mismatch: str) -> np.ndarray:
        """Note which requests lack an answer or have an error, and return the rank of each current stored row.

        A row's rank is the position in the index of the request that it answers, or -1 if it answers none.
        """
        plan = plan_as_last_run(results.folder, self._index, results.stored, on_mismatch)
        self._is_answered = ~plan.needs_answer
        self.num_unanswered = int(plan.needs_answer.sum())

        question_numbers = self._index.entries["question"]
        error_counts = np.bincount(question_numbers[plan.has_error]).tolist()
        self.num_errors: dict[str | None, int] = {}  # By question id, for the questions that have any.
        for number, count in enumerate(error_counts):
            if count:
                self.num_errors[self._questions[number].question_id] = count
        for number in np.unique(question_numbers[plan.needs_answer | plan.has_error]).tolist():
            self._questions[number].cell_names.add("error")

        # `plan.places` has the index of each request's row among the stored ones, and `ranks` is its inverse.
        # Unanswered requests all write to one spare item at the end, which saves a filtered copy of the positions.
        ranks = np.full(len(results.stored.current) + 1, -1, plan.places.dtype)
        row_of_request = np.where(self._is_answered, plan.places, -1)
        ranks[row_of_request] = np.arange(len(plan.places), dtype=ranks.dtype)
        return ranks

    def _sort_cells(self, results: Results, ranks: np.ndarray) -> None:
        """Give the sorter the cells of every stored row that has a rank, and note the columns that they call for."""
        stored = results.stored
        columns = None if self._overlay else SOURCE_COLUMNS  # An overlay replaces whole rows, so it needs them all.
        pieces = stored.fetch(results.folder, stored.current, columns)
        ranked_pieces = (rows.append_column("rank", pa.array(ranks[places])) for places, rows in pieces)
        for rows in in_batches(ranked_pieces):
            row_ranks = rows["rank"].to_numpy()
            rows = rows.drop_columns("rank")
            has_rank = row_ranks >= 0
            if not has_rank.all():
                rows = rows.filter(has_rank)
            rows = self._corrections.applied(rows)
            if self._overlay:
                rows = self._overlay.applied(rows)
            cells = cells_of(rows)
            self._note_columns(rows["question_id"], cells)
            self._sorter.add(cells, row_ranks[has_rank])
        for question in self._questions:
            question.add_implied_cells()

    def _note_columns(self, question_ids: pa.ChunkedArray, cells: pa.Table) -> None:
        """Give each question the columns, and the types, that these cells of its answers need."""
        for name in _CELLS_SHOWN_BY_ANSWERS:
            for question_id in question_ids.filter(cells[name].is_valid()).unique().to_pylist():
                self._questions_by_id[question_id].cell_names.add(name)
        for question in self._questions:
            if question.properties:
                question.widen_properties(question_ids, cells)

    def _batches(self, with_ids: bool) -> Iterator[WideBatch]:
        """Yield each batch of the manifest's records with their answers."""
        sorted_cells = Cursor(self._sorter.tables())
        unanswered = unanswered_cells()
        positions = np.ascontiguousarray(self._index.entries["position"])  # Of each request's record, from 1.
        rows_at_once = _CELLS_AT_ONCE // max(len(self.schema), 1)
        rows_at_once = max(min(rows_at_once, _MAX_ROWS_AT_ONCE), _MIN_ROWS_AT_ONCE)

        num_records_done = 0
        first_request = 0
        for records in in_batches(self._users_columns.tables(), rows_at_once):
            last_position = np.uint32(num_records_done + len(records))  # With another type, NumPy would copy them all.
            end_request = int(positions.searchsorted(last_position, "right"))
            requests = slice(first_request, end_request)
            is_answered = self._is_answered[requests]
            record_rows = positions[requests] - 1 - num_records_done  # Of each request's record in this batch.

            # Row 0 of the cells serves all unanswered requests, and the others follow in the requests' order.
            cells = pa.concat_tables([unanswered, *sorted_cells.take(int(is_answered.sum()))])
            answers = self._answer_columns(requests, cells, record_rows, len(records))
            request_ids = _request_ids(cells, record_rows[is_answered], len(records)) if with_ids else None
            yield WideBatch(pa.table([*records.columns, *answers], self.schema), request_ids)
            num_records_done += len(records)
            first_request = end_request

    def _answer_columns(self, requests: slice, cells: pa.Table, record_rows: np.ndarray, num_records: int) -> list[Any]:
        """Return the `added` columns of a batch. For each request, `record_rows` has its record's row in the batch."""
        is_answered = self._is_answered[requests]
        cell_rows = np.where(is_answered, is_answered.cumsum(), 0)
        question_numbers = self._index.entries["question"][requests]
        columns: dict[str, Any] = {}
        for members in grouped(question_numbers):
            question = self._questions[question_numbers[members[0]]]
            rows = np.full(num_records, -1)  # Each record's row in `cells`, or -1 if it was not asked this question.
            rows[record_rows[members]] = cell_rows[members]
            columns |= question.filled(cells, pa.array(rows, mask=rows < 0))
        for field in self.added:
            if field.name not in columns:  # No record of this batch has its question.
                columns[field.name] = pa.nulls(num_records, field.type)
        return [columns[name] for name in self.added.names]


def _request_ids(cells: pa.Table, answered_records: np.ndarray, num_records: int) -> pa.ChunkedArray:
    """Return each record's id. The first row of `cells` has none, and the rest belong to `answered_records`."""
    rows = np.zeros(num_records, np.int64)
    rows[answered_records] = np.arange(1, len(cells))
    return cells["id"].take(rows)
