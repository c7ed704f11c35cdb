"""Finds each row's gold value in its metadata, and grades the rows by it.

A gold value is a row's known right answer. It comes from a field of the manifest (the job's input file, whose extra
fields are stored with each result as JSON metadata), from a --gold-file, or from a review: an export of rows that
were drawn for a person to label. A reading is one way to interpret a gold value as an option, such as by the
option's text or by its position. A `GoldCell` holds the candidate gold values of one row.

`GoldReader` is the entry point. It first collects the rows of the fields that could be gold (`gold_rows.py`). Only
when it has seen all rows does it choose each question's gold field, and the reading of its values (`ties.py`).

Two field names are internal. GOLD is where a task file's gold value is stored in the metadata, and REVIEWED is the
field under which values from reviews and gold files are collected.

Rows arrive as Arrow tables. For speed, Python code runs once for each distinct metadata string of a table, and once for
each distinct pair of gold value and options, rather than once per row.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import codes_of, column_of, distinct, grouped, has_value
from batchrun.core.errors import Refusal
from batchrun.core.requests import GOLD, GOLD_FIELDS, OPTION_LABELS, SEEN
from batchrun.io.keys import strings_of
from batchrun.io.schema import Row
from batchrun.quality import readings, sampling
from batchrun.quality.decisions import MULTI_LABEL
from batchrun.quality.gold_rows import REVIEWED, FieldRows, GoldCell, QuestionTable, read_field
from batchrun.quality.gold_rows import STALE as STALE
from batchrun.quality.graded import GradedQuestion, GradedQuestions, count_of
from batchrun.quality.text_grading import extract_numbers_by_default

REVIEW_ID = "batchrun_id"  # The id column of a review file. A gold file that has this column is a review.
# These columns of a review say with what probability each row was drawn, and from how many rows.
REVIEW_PROBABILITY = "batchrun_probability"
REVIEW_POOL = "batchrun_pool"
REVIEW_EQUAL = "batchrun_equal"  # The ids of the other drawn rows that equal this one, as a JSON list.
SOURCE_FILE = "the file"  # The key under which each row of a gold file records the path of that file.
_MAX_SEEN_FIELDS = 1000

_decode_json = msgspec.json.Decoder().decode


class _MetadataKeys(NamedTuple):
    """The keys of the gold-related fields, exactly as one row's metadata spells them.

    Field names are compared after `_normalized`, so the field "label" may have the key " Label".
    """

    candidates: dict[str, str]  # Maps the name of each field that could be gold to its key, the likeliest first.
    reviewed: str  # The key of the column that a reviewer fills in.


class _FileValue(NamedTuple):
    """What the gold files say of one row."""

    value: Any
    is_in_sample: bool
    draw: tuple[float, float] | None  # As in `GoldCell`.


def reviewed_column(question_id: str | None) -> str:
    """Return the name of the column in which a reviewer corrects a question's answers."""
    prefix = "predicted" if question_id is None else question_id
    return f"{prefix}_reviewed"


class GoldReader:
    """Finds and interprets gold values, as configured by --gold, --gold-as and --gold-file."""

    def __init__(
        self,
        specs: Iterable[str],
        read_as: str | None,
        files: dict[str, list[Row]] | None = None,
        preferred: Sequence[str] = (),
        earlier_rules: bool = False,
    ) -> None:
        """Store the settings.

        Each of `specs` is a --gold argument, FIELD or QUESTION=FIELD, and `read_as` is the reading from --gold-as.
        `files` holds the rows of the gold files by request id. Their values take precedence over the manifest's.

        If several readings fit equally well, the one that comes first in `preferred` wins. With `earlier_rules`, values
        are interpreted as in releases up to 0.3.
        """
        # The fields that --gold names, by question id. The entry under None is the default for all questions.
        self._named_fields: dict[str | None, str] = {}
        for spec in specs:
            question_id, _, field_name = spec.rpartition("=")
            self._named_fields[question_id or None] = _normalized(field_name)
        self._file_rows = files or {}
        self._file_ids = pa.array(list(self._file_rows), pa.string())
        self._preferred = preferred
        self._earlier_rules = earlier_rules
        self._metadata_keys = lru_cache(maxsize=4096)(self._find_metadata_keys)

        self.read_as = read_as
        self.is_named = bool(self._named_fields or files)  # Whether the user has said where the gold values are.
        self.seen_fields: dict[str, None] = {}  # An ordered set of all field names in the metadata, for messages.
        self.unknown_ids = set(self._file_rows)  # The ids in the gold files that have not matched any row yet.
        # The columns that the task file declares as each question's gold. They are never guessed for another question.
        self.task_columns: Mapping[str | None, set[str]] = {}
        # This gives the rule by which a question's answers are extracted from its texts, if the user has set one.
        self.rule_of: Callable[[str | None], str | None] = lambda question_id: None

    def has_value(self, row: Row) -> bool:
        """Return whether the row has a gold value.

        If the row has options, a field guessed from its name (like `label`) counts only if its value names one of them.
        """
        cell = self._cell(row["question_id"], row["metadata"], row["id"])
        if cell.values.get(REVIEWED) is not None:
            return True
        if GOLD in cell.values:
            return cell.values[GOLD] is not None
        if self._named_fields or not row.get("choices"):
            return bool(cell.values)
        return any(_names_option(value, row, cell.option_labels) for value in cell.values.values())

    def has_field(self, row: Row) -> bool:
        """Return whether the row has any field that could be gold."""
        return bool(self._cell(row["question_id"], row["metadata"], row["id"]).values)

    def values_of(self, question_id: str | None, fields: Row) -> Row:
        """Return the non-empty fields of a record that could be the question's gold, the likeliest first."""
        by_name = {_normalized(name): value for name, value in fields.items()}
        return {name: by_name[name] for name in self._candidate_fields(question_id) if _is_filled(by_name.get(name))}

    def questions(self, tables: Iterable[pa.Table], num_omitted: Mapping[str | None, int] = {}) -> GradedQuestions:
        """Grade the rows of all the tables, and return them by question id, sorted.

        Each question gets one gold field: the likeliest candidate that any of its rows has. Values from reviews and
        gold files take precedence over that field. `num_omitted` counts, by question id, any rows without a gold value
        that the tables leave out.
        """
        present_fields: dict[str | None, set[str]] = defaultdict(set)  # By question id.
        collected: dict[tuple[str | None, str], FieldRows] = {}  # By question id and field.
        num_answered = Counter(num_omitted)
        for table in tables:
            question_ids = column_of(table, "question_id")
            for rows in grouped(codes_of(question_ids)):
                question_id = question_ids[rows[0]].as_py()
                # A table of one question is not copied.
                question_rows = table if len(rows) == len(table) else table.take(rows)
                question_table = self._with_cells(question_id, question_rows)
                for cell in question_table.cells:
                    present_fields[question_id].update(cell.values)
                num_answered[question_id] += int(has_value(question_table.table["status"], "ok").sum())
                likeliest_field = self._likeliest_field(question_id, present_fields[question_id])
                self._collect(question_table, likeliest_field, collected)

        questions = self._read_chosen_fields(present_fields, collected)
        for question_id, question in questions.items():
            question.num_answered = num_answered[question_id]
            num_with_gold = count_of(question.blocks) + question.unmatched + question.seen
            if num_with_gold == question.num_answered:
                # Every row has a gold value, so there is no selection bias: treat reviewed rows like the others.
                question.decisions = [replace(block, is_from_review=False) for block in question.decisions]
                question.texts = [replace(block, is_from_review=False) for block in question.texts]
            else:
                questions[question_id] = sampling.weighted(question)
        extract_numbers_by_default(questions)
        self._refuse_unused_flags(present_fields, questions)
        return dict(sorted(questions.items(), key=lambda item: item[0] or ""))

    def _collect(
        self, rows: QuestionTable, likeliest_field: str, collected: dict[tuple[str | None, str], FieldRows]
    ) -> None:
        """Add each row that has a gold value to `collected`, under REVIEWED if reviewed and else `likeliest_field`."""
        # These masks have one entry per distinct cell, not per row.
        is_reviewed = np.array([REVIEWED in cell.values for cell in rows.cells])
        has_field_value = np.array([cell.values.get(likeliest_field) is not None for cell in rows.cells])
        # A row counts as picked for its low confidence only if the review is its sole source of gold. If the manifest
        # has a value too, the review merely corrects it.
        is_review_only = np.array([cell.is_from_review for cell in rows.cells]) & ~has_field_value

        fields_and_masks = [(likeliest_field, has_field_value & ~is_reviewed), (REVIEWED, is_reviewed)]
        for field_name, is_in_field in fields_and_masks:
            for is_from_review in (False, True):
                is_wanted_cell = is_in_field & (is_review_only == is_from_review)
                if not is_wanted_cell.any():
                    continue
                key = (rows.question_id, field_name)
                if key not in collected:
                    collected[key] = FieldRows(
                        field_name, self.read_as, self._earlier_rules, self.rule_of(rows.question_id)
                    )
                collected[key].add(rows, has_gold=is_wanted_cell[rows.cell_of_row], is_from_review=is_from_review)

    def _read_chosen_fields(
        self, present_fields: dict[str | None, set[str]], collected: dict[tuple[str | None, str], FieldRows]
    ) -> GradedQuestions:
        """Grade each question by the values of its likeliest field and by its reviewed values.

        The entries are removed from `collected`, so that each field's ungraded rows are freed once it has been graded.
        """
        by_field: dict[str, dict[str | None, FieldRows]] = defaultdict(dict)
        for question_id, field_names in present_fields.items():
            for field_name in (self._likeliest_field(question_id, field_names), REVIEWED):
                if (question_id, field_name) in collected:
                    by_field[field_name][question_id] = collected.pop((question_id, field_name))

        questions: GradedQuestions = defaultdict(GradedQuestion)
        reviewed_last = sorted(by_field, key=lambda field_name: field_name == REVIEWED)
        for field_name in reviewed_last:
            graded = read_field(
                field_name,
                by_field.pop(field_name),
                is_named=bool(self._named_fields),
                read_as=self.read_as,
                preferred=self._preferred,
            )
            for question_id, question in graded.items():
                questions[question_id].include(question)
        return questions

    def _refuse_unused_flags(self, present_fields: dict[str | None, set[str]], questions: GradedQuestions) -> None:
        """Refuse a --gold-file, or a --gold QUESTION=FIELD, that gave no row a gold value."""
        if self._file_rows and not any(REVIEWED in field_names for field_names in present_fields.values()):
            raise Refusal(
                "--gold-file has no gold value for any of these rows; fill in its columns that end in _reviewed, or "
                "name the column that you corrected with --gold"
            )
        named_questions = [question_id for question_id in self._named_fields if question_id is not None]
        without_rows = [question_id for question_id in named_questions if question_id not in questions]
        if without_rows:
            question_id = min(without_rows)
            field_name = self._named_fields[question_id]
            raise Refusal(f"--gold: no row of a question '{question_id}' has the field '{field_name}'")

    def _candidate_fields(self, question_id: str | None) -> list[str]:
        """Return the names of the fields that could be a question's gold, the likeliest first."""
        named_field = self._named_fields.get(question_id, self._named_fields.get(None))
        if named_field:
            return [named_field]
        if self._named_fields:  # The user has named other questions' fields, so nothing is guessed.
            return [GOLD]
        likely_names = [(question_id or "").lower(), *GOLD_FIELDS]
        claimed_columns = set().union(*self.task_columns.values())
        return [GOLD] + [name for name in likely_names if name not in claimed_columns]

    def _likeliest_field(self, question_id: str | None, present_fields: set[str]) -> str:
        """Return the first candidate that is among these fields, or "" if none is."""
        for name in self._candidate_fields(question_id):
            if name in present_fields:
                return name
        return ""

    def _find_metadata_keys(self, question_id: str | None, *metadata_keys: str) -> _MetadataKeys:
        """Find the gold-related keys among a row's metadata keys, and record every key in `seen_fields`."""
        key_of_name = {_normalized(key): key for key in metadata_keys}
        if len(self.seen_fields) < _MAX_SEEN_FIELDS:
            self.seen_fields |= dict.fromkeys(key_of_name)
        candidates = {name: key_of_name[name] for name in self._candidate_fields(question_id) if name in key_of_name}
        reviewed_name = reviewed_column(question_id).lower()
        return _MetadataKeys(candidates, reviewed=key_of_name.get(reviewed_name, reviewed_name))

    def _with_cells(self, question_id: str | None, table: pa.Table) -> QuestionTable:
        """Find the distinct gold cells of one question's rows, and which of them each row has."""
        metadata = column_of(table, "metadata")
        # A row's cell depends on its metadata, and on its id only if a gold file lists that id. Leave the other ids
        # null, so that rows with equal metadata are handled together. A "source" is a distinct (metadata, id) pair.
        file_ids = pa.nulls(len(table), pa.string())
        if self._file_rows:
            request_ids = column_of(table, "id")
            file_ids = pc.if_else(pc.is_in(request_ids, self._file_ids), request_ids, file_ids)
        first_rows, source_of_row = distinct(codes_of(metadata), codes_of(file_ids))

        # Sources that differ only in fields unrelated to gold give equal cells, so deduplicate the cells too.
        cells: list[GoldCell] = []
        index_of_cell: dict[bytes, int] = {}
        cell_of_source = []
        sources = zip(strings_of(metadata.take(first_rows)), strings_of(file_ids.take(first_rows)), strict=True)
        for encoded_metadata, request_id in sources:
            cell = self._cell(question_id, encoded_metadata, request_id)
            index = index_of_cell.setdefault(msgspec.json.encode(cell), len(cells))
            if index == len(cells):
                cells.append(cell)
            cell_of_source.append(index)
        return QuestionTable(question_id, table, cells, cell_of_row=np.array(cell_of_source)[source_of_row])

    def _cell(self, question_id: str | None, encoded_metadata: str, request_id: str | None) -> GoldCell:
        """Collect one row's candidate gold values from its metadata and from the gold files."""
        metadata = _decode_json(encoded_metadata)
        actual_keys = self._metadata_keys(question_id, *metadata)
        values = {}
        for name, key in actual_keys.candidates.items():
            value = metadata[key]
            if _is_filled(value):
                values[name] = value
            elif name == GOLD:  # Keep a task's gold field even when empty, so that no other field is guessed.
                values[name] = None

        reviewed_value, is_in_sample, draw = self._value_in_files(question_id, request_id or "")
        if reviewed_value is None:
            reviewed_value = metadata.get(actual_keys.reviewed)
        is_reviewed = _is_filled(reviewed_value)
        if is_reviewed:
            values[REVIEWED] = reviewed_value
        return GoldCell(
            values=values,
            is_seen=metadata.get(SEEN) is True,
            option_labels=metadata.get(OPTION_LABELS, []),
            is_from_review=is_reviewed and not is_in_sample,
            draw=draw,
        )

    def _value_in_files(self, question_id: str | None, request_id: str) -> _FileValue:
        """Return the last value that the gold files give a row, or None, and how the row came to be labelled.

        "In a sample" means that an ordinary gold file labels the row, so it was not picked for its low confidence as
        the rows of a review are.
        """
        last_value = None
        is_in_sample = False
        draw = None
        first_value_by_file: dict[str, Any] = {}
        for file_row in self._file_rows.get(request_id, ()):
            self.unknown_ids.discard(request_id)
            value = self._value_in_file_row(question_id, file_row)
            if value is None:
                continue
            first_value = first_value_by_file.setdefault(file_row.get(SOURCE_FILE, ""), value)
            _refuse_contradiction(first_value, value, file_row)
            last_value = value
            if REVIEW_ID not in file_row:
                is_in_sample = True
            draw = draw or _draw_of(file_row)
        return _FileValue(last_value, is_in_sample, draw)

    def _value_in_file_row(self, question_id: str | None, file_row: Row) -> Any:
        """Return the question's gold value in one row of a gold file, or None if it has none."""
        reviewed_value = file_row.get(reviewed_column(question_id).lower())
        if _is_filled(reviewed_value):
            return reviewed_value
        # A review's file also has the manifest's own columns. They count only if --gold names them.
        if REVIEW_ID in file_row and not self._named_fields:
            return None
        values = list(self.values_of(question_id, file_row).values())
        own_columns = self.task_columns.get(question_id, set())
        if len(own_columns) == 1 and not self._named_fields:  # The file may name its column as the manifest does.
            values.insert(0, file_row.get(min(own_columns)))
        return next(filter(_is_filled, values), None)


def _draw_of(file_row: Row) -> tuple[float, float] | None:
    """Return the probability with which a review drew a row, and from how many rows, if its file says."""
    if not _is_filled(file_row.get(REVIEW_PROBABILITY)):
        return None
    try:
        # A spreadsheet may have saved the number with a decimal comma.
        probability = float(str(file_row[REVIEW_PROBABILITY]).replace(",", "."))
        pool = float(file_row.get(REVIEW_POOL) or 0)
    except ValueError:
        probability = pool = 0
    if not (0 < probability <= 1 and 1 <= pool < math.inf):
        raise Refusal(
            f"--gold-file {file_row[SOURCE_FILE]}: the row {file_row.get(REVIEW_ID)} has lost the numbers in its "
            f"{REVIEW_PROBABILITY} and {REVIEW_POOL}; keep those columns as they were exported"
        )
    return probability, pool


def _normalized(field_name: str) -> str:
    return field_name.strip().lower()


def _is_filled(value: Any) -> bool:
    return value not in (None, "")


def _names_option(value: Any, row: Row, option_labels: list[str]) -> bool:
    """Return whether some reading of the value names an option of the row."""
    is_multi_label = row.get("type") == MULTI_LABEL
    for reading in readings.READINGS:
        options = readings.correct_options(
            value, row["choices"], option_labels=option_labels, is_multi_label=is_multi_label, reading=reading
        )
        if options is not None:
            return True
    return False


def _refuse_contradiction(first: Any, second: Any, file_row: Row) -> None:
    """Raise if one file gives a row two different gold values, since the result would depend on the line order."""
    if str(first).strip().casefold() == str(second).strip().casefold():
        return
    request_id = file_row.get(REVIEW_ID, file_row.get("id"))
    row_name = "one text" if request_id is None else f"the row {request_id}"
    raise Refusal(
        f"--gold-file {file_row.get(SOURCE_FILE, '')} gives {row_name} two gold values, "
        f"'{str(first)[:40]}' and '{str(second)[:40]}'; keep only one of them"
    )
