"""Builds the wide table: the user's input table (the manifest), with answer columns added for each question.

A record is one row of the manifest. It makes one request per question, and each request's result is one stored row.
A cell is one value that an answer adds to the wide table, such as its label or its confidence.

The table is built in two passes, since the results may be larger than memory. The first turns the stored rows into
cells (`wide_cells.py`), and sorts these into the manifest's order. The second reads the manifest again, and joins each
batch of records with their cells (`wide_questions.py`).
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from batchrun.core.columns import grouped
from batchrun.core.errors import Refusal
from batchrun.io.tables import Cursor, Sorter, in_batches
from batchrun.jobs.job import Job
from batchrun.jobs.plan import plan_as_last_run
from batchrun.manifests.catalogue import MAX_QUESTIONS
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.table import OwnColumns
from batchrun.quality.calibration import Corrections
from batchrun.results.results import Results
from batchrun.results.samples import SampleTable, WideBatch
from batchrun.results.wide_cells import SOURCE_COLUMNS, cells_of, unanswered_cells
from batchrun.results.wide_questions import QuestionColumns, name_columns

# A batch aims for this number of values (rows times columns), but its row count stays within the two bounds.
_VALUES_PER_BATCH = 1 << 20
_MIN_BATCH_ROWS = 256
_MAX_BATCH_ROWS = 1 << 16

# A question's settings do not reveal whether it needs these columns. It gets each if any answer has a value for it.
_ANSWER_DEPENDENT_CELLS = (
    "reasoning",
    "samples_reasoning",
    "samples",
    "labels",
    "score",
    "embeddings",
    "review_reason",
    "student",
)


class OtherAnswers(Protocol):
    """Answers from a second output folder, which replace some of the exported ones. `overlay.py` implements this."""

    question_ids: set[str | None]

    def apply(self, table: pa.Table) -> pa.Table:
        """Return these stored rows, with the second folder's answers substituted."""


class WideTable:
    """The user's table with its answers. Rows skipped by the task file's `where` filter are kept, with null answers."""

    def __init__(
        self,
        results: Results,
        index: ManifestIndex,
        job: Job,
        corrections: Corrections,
        scratch: Path | None,
        overlay: OtherAnswers | None = None,
    ) -> None:
        """Run the first pass, which reads and sorts the stored rows and determines the columns.

        `corrections` calibrates the stored probabilities. `scratch` is a folder for the sort's temporary files.
        """
        if not index.questions.is_whole:
            raise Refusal(f"--wide would have columns for over {MAX_QUESTIONS:,} question ids; export without it")
        self._index = index
        self._corrections = corrections
        self._overlay = overlay
        # Indexed by question number. A "form" holds the settings of a request that determine its columns.
        self._questions = [QuestionColumns(question_id, forms) for question_id, forms in index.questions.forms()]
        self._questions_by_id = {question.question_id: question for question in self._questions}
        for question in self._questions:
            if question.question_id in corrections.fits:
                question.cell_names.add("needs_review")
            question.add_extracted_cells(results.extraction.rule_of(question.question_id))
            if overlay and question.question_id in overlay.question_ids:
                question.cell_names.add("answered_by")
                question.has_mixed_schemas = True

        ranks = self._match_with_stored_rows(results, job)
        self._sorter = Sorter(len(index.entries), results.stored.size, scratch)
        self._sort_cells(results, ranks)

        self._users_columns = OwnColumns(index.manifest)
        users_schema = self._users_columns.schema
        self.added = name_columns(self._questions, users_schema.names)  # The columns that hold the answers.
        self.schema = pa.schema([*users_schema, *self.added], users_schema.metadata)

    def tables(self) -> Iterator[pa.Table]:
        """Return the table in batches. A WideTable can be iterated only once."""
        return (batch.table for batch in self._batches(with_ids=False))

    def by_sample(self) -> tuple[pa.Schema, Iterator[pa.Table]]:
        """Return the schema and batches of a table with one row per sample. Use this instead of `tables`."""
        list_columns = {}
        for question in self._questions:
            list_columns.update(question.sample_lists())
        samples = SampleTable(self.schema, list_columns)
        return samples.schema, samples.tables(self._batches(with_ids=True))

    def columns_of(self, question_id: str | None) -> dict[Any, str]:
        """Return a question's column names, keyed by content: a cell name such as "label", or a JSON property path."""
        return self._questions_by_id[question_id].names

    def _match_with_stored_rows(self, results: Results, job: Job) -> np.ndarray:
        """Note which requests lack an answer or have an error, and return the rank of each current stored row.

        A row's rank is the position in the index of the request that it answers, or -1 if it answers none.
        """
        plan = plan_as_last_run(results.folder, self._index, results.stored, job)
        self._is_answered = ~plan.needs_answer
        self.num_unanswered = int(plan.needs_answer.sum())

        question_numbers = self._index.entries["question"]
        error_counts = np.bincount(question_numbers[plan.has_error]).tolist()
        self.num_errors: dict[str | None, int] = {}  # Keyed by question id. Questions without errors are omitted.
        for number, count in enumerate(error_counts):
            if count:
                self.num_errors[self._questions[number].question_id] = count
        for number in np.unique(question_numbers[plan.needs_answer | plan.has_error]).tolist():
            self._questions[number].cell_names.add("error")

        # `plan.places` has the index of each request's row among the stored ones, and `ranks` is its inverse.
        # Unanswered requests all write to index -1, a spare element at the end. That avoids making filtered copies.
        ranks = np.full(len(results.stored.current) + 1, -1, plan.places.dtype)
        row_of_request = np.where(self._is_answered, plan.places, -1)
        ranks[row_of_request] = np.arange(len(plan.places), dtype=ranks.dtype)
        return ranks

    def _sort_cells(self, results: Results, ranks: np.ndarray) -> None:
        """Add the cells of every stored row with a rank of 0 or more to the sorter, and record the columns needed."""
        stored = results.stored
        columns = None if self._overlay else SOURCE_COLUMNS  # An overlay replaces whole rows, so it needs them all.
        parts = stored.fetch(results.folder, stored.current, columns)
        ranked_parts = (rows.append_column("rank", pa.array(ranks[places])) for places, rows in parts)
        for rows in in_batches(ranked_parts):
            row_ranks = rows["rank"].to_numpy()
            rows = rows.drop_columns("rank")
            has_rank = row_ranks >= 0
            if not has_rank.all():
                rows = rows.filter(has_rank)
            rows = self._corrections.apply(rows)
            if self._overlay:
                rows = self._overlay.apply(rows)
            cells = cells_of(results.extraction.apply(rows))
            self._note_columns(rows["question_id"], cells)
            self._sorter.add(cells, row_ranks[has_rank])
        for question in self._questions:
            question.add_implied_cells()

    def _note_columns(self, question_ids: pa.ChunkedArray, cells: pa.Table) -> None:
        """Add the columns that these answers need to their questions, and widen column types where necessary."""
        for name in _ANSWER_DEPENDENT_CELLS:
            for question_id in question_ids.filter(cells[name].is_valid()).unique().to_pylist():
                self._questions_by_id[question_id].cell_names.add(name)
        for question in self._questions:
            if question.properties:
                question.widen_properties(question_ids, cells)

    def _batches(self, with_ids: bool) -> Iterator[WideBatch]:
        """Yield each batch of the manifest's records with their answers."""
        sorted_cells = Cursor(self._sorter.tables())
        unanswered = unanswered_cells()
        # For each request, the 1-based position of its record in the manifest.
        positions = np.ascontiguousarray(self._index.entries["position"])
        rows_per_batch = _VALUES_PER_BATCH // max(len(self.schema), 1)
        rows_per_batch = max(min(rows_per_batch, _MAX_BATCH_ROWS), _MIN_BATCH_ROWS)

        num_records_done = 0
        first_request = 0
        for records in in_batches(self._users_columns.tables(), rows_per_batch):
            # Match the dtype of `positions`. Otherwise `searchsorted` would convert the whole array for every batch.
            last_position = np.uint32(num_records_done + len(records))
            end_request = int(positions.searchsorted(last_position, "right"))
            requests = slice(first_request, end_request)
            is_answered = self._is_answered[requests]
            # For each request, the row of its record within this batch.
            record_rows = positions[requests] - 1 - num_records_done

            # Row 0 of `cells` is shared by all unanswered requests. The answered ones follow, in request order.
            cells = pa.concat_tables([unanswered, *sorted_cells.take(int(is_answered.sum()))])
            answers = self._answer_columns(requests, cells, record_rows, len(records))
            request_ids = _request_ids(cells, record_rows[is_answered], len(records)) if with_ids else None
            yield WideBatch(pa.table([*records.columns, *answers], self.schema), request_ids)
            num_records_done += len(records)
            first_request = end_request

    def _answer_columns(self, requests: slice, cells: pa.Table, record_rows: np.ndarray, num_records: int) -> list[Any]:
        """Return the `added` columns of a batch. For each request, `record_rows` has its record's row in the batch."""
        is_answered = self._is_answered[requests]
        cell_rows = np.where(is_answered, is_answered.cumsum(), 0)  # Each request's row in `cells`, or 0 if unanswered.
        question_numbers = self._index.entries["question"][requests]
        columns: dict[str, Any] = {}
        for request_indices in grouped(question_numbers):
            question = self._questions[question_numbers[request_indices[0]]]
            rows = np.full(num_records, -1)  # Each record's row in `cells`, or -1 if it was not asked this question.
            rows[record_rows[request_indices]] = cell_rows[request_indices]
            columns |= question.filled(cells, pa.array(rows, mask=rows < 0))
        for field in self.added:
            if field.name not in columns:  # No record in this batch was asked this column's question.
                columns[field.name] = pa.nulls(num_records, field.type)
        return [columns[name] for name in self.added.names]


def _request_ids(cells: pa.Table, answered_records: np.ndarray, num_records: int) -> pa.ChunkedArray:
    """Return each record's request id, or null if the record has no answer.

    Row 0 of `cells` has a null id, and row i + 1 belongs to the record `answered_records[i]`.
    """
    rows = np.zeros(num_records, np.int64)
    rows[answered_records] = np.arange(1, len(cells))
    return cells["id"].take(rows)
