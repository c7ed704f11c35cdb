"""Finds each row's gold value in its metadata, and the option that it names.

Rows come as tables. Python sees each distinct metadata of a table once, and each distinct value and options.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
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
from batchrun.quality import readings
from batchrun.quality.beliefs import MULTI_LABEL, Beliefs, lengths_of, matrix_of
from batchrun.quality.graded import Decisions, Question, Questions, Texts, count_of
from batchrun.quality.matching import match_of
from batchrun.quality.ties import best_readings, choose_reading, num_explained
from batchrun.quality.unread import Unread, resolved, unread_of

STALE = "stale"  # As a row's status.
REVIEW_ID = "batchrun_id"  # The column by which a review's file names its rows.
SOURCE_FILE = "the file"  # In a row of a gold file: that file's name.
# Columns that stay with the rows, if a table has them. The last is filled in with a generation's gold value, as JSON.
KEPT = ("id", "group", "place", "gold")
_REVIEWED = "_reviewed"
_MOST_FIELDS_SEEN = 1000
_MOST_VALUES_KEPT = 1000

_decode = msgspec.json.Decoder().decode


class _Cell(NamedTuple):
    """What a row's metadata says of its gold value."""

    values: Row  # By field. A task's gold field counts even where it is empty.
    is_seen: bool
    labels: list[str]
    is_from_review: bool  # A review gave it a value, and no other file of gold values did.


@dataclass
class _Field:
    """One question's rows, if this is their gold field."""

    question: Question = field(default_factory=Question)
    unread: list[Unread] = field(default_factory=list)
    values: set[str] = field(default_factory=set)  # The distinct ones, unless there are many.

    def num_explained(self) -> int:
        cases = [block.cases for block in self.unread]
        return num_explained(cases, best_readings(cases)[0])

    def is_read_whole(self) -> bool:
        return self.num_explained() == sum(len(block.decisions) for block in self.unread)


def reviewed_column(question_id: str | None) -> str:
    return f"{'predicted' if question_id is None else question_id}_reviewed"


class Gold:
    def __init__(
        self,
        specs: Iterable[str],
        read_as: str | None,
        files: dict[str, list[Row]] | None = None,
        preferred: Sequence[str] = (),
        earlier_rules: bool = False,
    ) -> None:
        """Each spec is FIELD or QUESTION=FIELD. `files` has further rows by id, whose values beat the manifest's.

        A tie between readings goes to the first of `preferred` that is in it.
        """
        self._preferred = preferred
        self._earlier_rules = earlier_rules
        pairs = (spec.rpartition("=") for spec in specs)
        self._fields = {question or None: name.strip().lower() for question, _, name in pairs}
        self.read_as, self._files, self.is_named = read_as, files or {}, bool(self._fields or files)
        self._file_ids = pa.array(list(self._files), pa.string())
        self._spellings = lru_cache(maxsize=4096)(self._find_spellings)
        self.seen_fields: dict[str, None] = {}
        self.unknown_ids = set(self._files)
        self.claimed_columns: Collection[str] = ()  # A task gives these to some question, so no other may guess them.

    def has_value(self, row: Row) -> bool:
        """Return whether the row has a gold value. A column with a likely name counts only if it could be one."""
        cell = self._cell(row["question_id"], row["metadata"], row["id"])
        if cell.values.get(_REVIEWED) is not None:
            return True
        if GOLD in cell.values:
            return cell.values[GOLD] is not None
        if self._fields or not row.get("choices"):
            return bool(cell.values)
        return any(_names_option(value, row, cell.labels) for value in cell.values.values())

    def has_field(self, row: Row) -> bool:
        return bool(self._cell(row["question_id"], row["metadata"], row["id"]).values)

    def questions(self, tables: Iterable[pa.Table]) -> Questions:
        """Each question has one gold field: the first of the usual ones that any of its rows has."""
        present: dict[str | None, set[str]] = defaultdict(set)
        fields: dict[tuple[str | None, str], _Field] = defaultdict(_Field)
        num_answered = Counter[str | None]()
        for table in tables:
            names = column_of(table, "question_id")
            for rows in grouped(codes_of(names)):
                name, own = names[rows[0]].as_py(), table if len(rows) == len(table) else table.take(rows)
                cells, cell_of = self._cells(name, own)
                present[name] |= {each for cell in cells for each in cell.values}
                num_answered[name] += int(has_value(own["status"], "ok").sum())
                usual = self._usual(name, present[name])
                # A review may also correct a value that the manifest has. That row was not picked for its doubt.
                is_picked = np.array([cell.is_from_review and cell.values.get(usual) is None for cell in cells])
                for gold in (usual, _REVIEWED):
                    has = np.array([x.values.get(gold) is not None for x in cells])
                    has &= np.array([gold == _REVIEWED or _REVIEWED not in x.values for x in cells])
                    for is_from_review in (False, True):
                        in_part = has & (is_picked == is_from_review)
                        if in_part.any():
                            rows_in_part = in_part[cell_of]
                            self._add(fields[name, gold], name, gold, own, cells, cell_of, rows_in_part, is_from_review)
        by_field: dict[str, dict[str | None, _Field]] = defaultdict(dict)
        for name, found in present.items():
            for gold in (self._usual(name, found), _REVIEWED):
                if (name, gold) in fields:
                    by_field[gold][name] = fields.pop((name, gold))
        questions: Questions = defaultdict(Question)
        for gold in sorted(by_field, key=lambda field_name: field_name == _REVIEWED):
            for name, question in self._read_field(gold, by_field.pop(gold)).items():
                questions[name].include(question)
        for name, question in questions.items():
            if count_of(question.blocks) + question.unmatched + question.seen == num_answered[name]:
                # Every row has a gold value, so how some came by theirs biases nothing.
                question.decisions = [replace(block, is_from_review=False) for block in question.decisions]
                question.texts = [replace(block, is_from_review=False) for block in question.texts]
        if self._files and all(_REVIEWED not in each for each in present.values()):
            raise Refusal(
                "--gold-file has no gold value for any of these rows; fill in its columns that end in _reviewed, or "
                "name the column that you corrected with --gold"
            )
        if strangers := sorted(map(str, self._fields.keys() - questions.keys() - {None})):
            raise Refusal(f"--gold: no row of a question '{strangers[0]}' has the field '{self._fields[strangers[0]]}'")
        return dict(sorted(questions.items(), key=lambda item: item[0] or ""))

    def values_of(self, question_id: str | None, fields: Row) -> Row:
        """Those of its fields that could be the question's gold and are not empty, the likeliest first."""
        fields = {name.strip().lower(): value for name, value in fields.items()}
        return {name: fields[name] for name in self._names(question_id) if fields.get(name) not in (None, "")}

    def _names(self, question_id: str | None) -> list[str]:
        if named := self._fields.get(question_id, self._fields.get(None)):
            return [named]
        if self._fields:
            return [GOLD]
        guesses = [(question_id or "").lower(), *GOLD_FIELDS]
        return [GOLD, *(name for name in guesses if name not in self.claimed_columns)]

    def _usual(self, question_id: str | None, present: set[str]) -> str:
        return next((name for name in self._names(question_id) if name in present), "")

    def _find_spellings(self, question_id: str | None, *written: str) -> tuple[list[tuple[str, str]], str]:
        """Among these fields: each that could be gold with its spelling, and the spelling of the reviewed one."""
        spellings = {each.strip().lower(): each for each in written}
        self.seen_fields |= dict.fromkeys(spellings if len(self.seen_fields) < _MOST_FIELDS_SEEN else ())
        possible = [(name, spellings[name]) for name in self._names(question_id) if name in spellings]
        return possible, spellings.get(column := reviewed_column(question_id).lower(), column)

    def _cell(self, question_id: str | None, encoded: str, request_id: str | None) -> _Cell:
        metadata = _decode(encoded)
        possible, reviewed = self._spellings(question_id, *metadata)
        values = {}
        for name, written in possible:
            if (value := metadata[written]) not in (None, "") or name == GOLD:
                values[name] = None if value == "" else value
        reviews = [metadata.get(reviewed)]
        is_in_sample = False
        value_by_file: dict[str, Any] = {}
        for other in self._files.get(request_id or "", ()):  # A review's file also has the manifest's own columns.
            self.unknown_ids.discard(request_id or "")
            plain = self.values_of(question_id, other).values() if self._fields or REVIEW_ID not in other else ()
            of_file = [other.get(reviewed_column(question_id).lower()), *plain]
            reviews[:0] = of_file
            given = next((value for value in of_file if value not in (None, "")), None)
            if given is None:
                continue
            _refuse_contradiction(value_by_file.setdefault(other.get(SOURCE_FILE, ""), given), given, other)
            if REVIEW_ID not in other:
                is_in_sample = True
        for each in reversed(reviews):
            if each not in (None, ""):
                values[_REVIEWED] = each
        is_from_review = _REVIEWED in values and not is_in_sample
        return _Cell(values, metadata.get(SEEN) is True, metadata.get(OPTION_LABELS, []), is_from_review)

    def _cells(self, question_id: str | None, table: pa.Table) -> tuple[list[_Cell], np.ndarray]:
        """The distinct ones, and each row's."""
        metadata, ids = column_of(table, "metadata"), pa.nulls(len(table), pa.string())
        if self._files:
            ids = pc.if_else(pc.is_in(column_of(table, "id"), self._file_ids), column_of(table, "id"), ids)
        firsts, source_of = distinct(codes_of(metadata), codes_of(ids))
        found: dict[bytes, tuple[int, _Cell]] = {}
        numbers = []
        for encoded, request_id in zip(strings_of(metadata.take(firsts)), strings_of(ids.take(firsts)), strict=True):
            cell = self._cell(question_id, encoded, request_id)
            numbers.append(found.setdefault(msgspec.json.encode(cell), (len(found), cell))[0])
        return [cell for _, cell in found.values()], np.array(numbers)[source_of]

    def _add(
        self,
        to: _Field,
        question_id: str | None,
        name: str,
        table: pa.Table,
        cells: list[_Cell],
        cell_of: np.ndarray,
        has_gold: np.ndarray,
        is_from_review: bool,
    ) -> None:
        question, kept = to.question, table.select([each for each in KEPT if each in table.schema.names])
        question.fields.add(name.removeprefix("_") if name in (GOLD, _REVIEWED) else name)
        question.errors += int((has_gold & has_value(table["status"], "error")).sum())
        question.stale += int((has_gold & has_value(table["status"], STALE)).sum())
        is_ok, is_seen = has_gold & has_value(table["status"], "ok"), np.array([x.is_seen for x in cells])[cell_of]
        question.seen += int((is_ok & is_seen).sum())
        is_judged, is_decision = is_ok & ~is_seen, has_value(table["kind"], "decision")

        if len(to.values) < _MOST_VALUES_KEPT:
            to.values |= {str(cells[at].values[name]) for at in np.unique(cell_of[has_gold])[:_MOST_VALUES_KEPT]}

        if len(rows := np.flatnonzero(is_judged & ~is_decision)):
            golds = {at: msgspec.json.encode(cells[at].values[name]) for at in np.unique(cell_of[rows]).tolist()}
            own, texts = [golds[at] for at in cell_of[rows].tolist()], strings_of(table["text"].take(rows))
            is_exact, f1 = zip(*(match_of(x or "", y) for x, y in zip(texts, own, strict=True)), strict=True)
            about = kept.take(rows)
            if "gold" in kept.schema.names:
                about = about.drop_columns("gold").append_column("gold", pa.array(own))
            question.texts.append(Texts(question_id, about, np.array(is_exact), np.array(f1), is_from_review))

        # The values of rows that are never judged still show how the others are to be read.
        answered, choices = np.flatnonzero(is_ok & is_decision), column_of(table, "choices")
        widths, is_multi = lengths_of(choices), has_value(table["type"], MULTI_LABEL)
        for group in grouped(widths[answered], is_multi[answered], is_seen[answered]):
            rows = answered[group]
            block = _decisions(question_id, table, kept, rows, int(widths[rows[0]]), bool(is_multi[rows[0]]))
            block = replace(block, is_from_review=is_from_review)
            firsts, case_of = distinct(cell_of[rows], block.set_of)
            cases = [
                (cells[cell].values[name], cells[cell].labels, option_set)
                for cell, option_set in zip(cell_of[rows[firsts]].tolist(), block.set_of[firsts].tolist(), strict=True)
            ]
            is_counted = not is_seen[rows[0]]
            to.unread.append(unread_of(block, cases, _narrow(case_of), is_counted, self.read_as, self._earlier_rules))

    def _read_field(self, name: str, of_questions: dict[str | None, _Field]) -> Questions:
        """Read the values of the questions whose gold field has this name. Each question has one reading."""
        # These two names stand for another column in each question.
        is_one_column = name not in (GOLD, _REVIEWED)
        is_guessed = is_one_column and not self._fields
        if is_guessed:
            of_questions = _without_strangers(of_questions)
        explained = [found for found in of_questions.values() if found.num_explained()]
        of_siblings = {tuple(best_readings([block.cases for block in found.unread])) for found in explained}
        questions: Questions = {}
        for question_id, found in of_questions.items():
            questions[question_id] = found.question
            if not found.unread:
                continue
            subject = f"the gold values of the question '{question_id}'" if question_id else "the gold values"
            cases = [block.cases for block in found.unread]
            siblings = list(of_siblings) if is_one_column else []
            way = choose_reading(cases, self.read_as, self._preferred, siblings, subject)
            found.question.include(resolved(found.unread, way))
            if is_guessed and not explained:  # The column only has a likely name, and holds something else.
                found.question.unreadable = 0
        return questions


def _names_option(value: Any, row: Row, labels: list[str]) -> bool:
    """Return whether some reading of the value names an option of the row."""
    is_multi_label = row.get("type") == MULTI_LABEL
    return any(
        readings.right_options(value, row["choices"], labels, is_multi_label, way, False) is not None
        for way in readings.WAYS
    )


def _refuse_contradiction(first: Any, second: Any, row_of_file: Row) -> None:
    """Refuse two gold values of one file for one row, since the file's order would decide between them."""
    if str(first).strip().casefold() == str(second).strip().casefold():
        return
    row_id = row_of_file.get(REVIEW_ID, row_of_file.get("id"))
    raise Refusal(
        f"--gold-file {row_of_file.get(SOURCE_FILE, '')} gives the row {row_id} two gold values, "
        f"'{str(first)[:40]}' and '{str(second)[:40]}'; keep only one of them"
    )


def _without_strangers(of_questions: dict[str | None, _Field]) -> dict[str | None, _Field]:
    """Leave out the questions that only see another's gold, as when several are asked of a table with one `label`."""
    whole = {name: found for name, found in of_questions.items() if found.is_read_whole()}
    of_decisions = {frozenset(found.values) for found in whole.values() if found.unread}
    of_texts = {frozenset(found.values) for found in whole.values() if found.question.texts}
    kept = {}
    for name, found in of_questions.items():
        values = frozenset(found.values)
        is_stranger = values in of_decisions or (values in of_texts and not found.num_explained())
        if name in whole or not is_stranger:
            kept[name] = found
    return kept


def _narrow(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.min_scalar_type(int(numbers.max())))


def _decisions(
    question_id: str | None, table: pa.Table, kept: pa.Table, rows: np.ndarray, width: int, is_multi_label: bool
) -> Decisions:
    """Without their gold. Rows that have not been answered have no probabilities."""
    choices, lists = column_of(table, "choices").take(rows), column_of(table, "probabilities")
    firsts, set_of = distinct(codes_of(choices))
    beliefs = Beliefs(matrix_of(lists, rows, width * (lists.null_count < len(lists))), is_multi_label)
    scores, values = column_of(table, "normalized_scores"), column_of(table, "expected_value").take(rows)
    picks, is_scored = None, lengths_of(scores)[rows] > 0
    if is_scored.any():
        picks = np.full(len(rows), -1, np.int16)
        picks[is_scored] = matrix_of(scores, rows[is_scored], width).argmax(1)
    expected: Any = values.to_numpy(zero_copy_only=False) if values.null_count < len(values) else None
    own = choices.take(firsts), _narrow(set_of), beliefs, np.zeros((len(rows), 0)), picks, expected
    return Decisions(question_id, kept.take(rows), *own)
