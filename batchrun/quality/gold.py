"""Finds each row's gold value in its metadata, and the option that it names.

Rows come as tables. Python sees each distinct metadata of a table once, and each distinct value and options.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.columns import codes_of, column_of, distinct, grouped, has_value
from batchrun.errors import Refusal
from batchrun.io.keys import strings_of
from batchrun.io.schema import Row
from batchrun.quality.beliefs import MULTI_LABEL, Beliefs, lengths_of, matrix_of
from batchrun.quality.graded import Decisions, Question, Questions, Texts
from batchrun.quality.readings import READINGS, acceptable_texts, right_options, starts_with_yes, through_labels
from batchrun.quality.words import match_of
from batchrun.requests import GOLD, GOLD_FIELDS, OPTION_LABELS, SEEN

STALE = "stale"  # As a row's status.
REVIEW_ID = "batchrun_id"  # The column by which a review's file names its rows.
# Columns that stay with the rows, if a table has them. The last is filled in with a generation's acceptable texts.
KEPT = ("id", "group", "place", "acceptable")
_REVIEWED = "_reviewed"
_MOST_FIELDS_SEEN = 1000

_decode = msgspec.json.Decoder().decode


class _Cell(NamedTuple):
    """What a row's metadata says of its gold value."""

    values: Row  # By field. A task's gold field counts even where it is empty.
    is_seen: bool
    labels: list[str]


class _Unread(NamedTuple):
    """Decisions, with what each way of reading makes of each distinct gold value. -1 is no option."""

    block: Decisions
    case_of: np.ndarray
    options: dict[str, np.ndarray]
    unmatched: dict[str, list[str]]


@dataclass
class _Field:
    """One question's rows, if this is their gold field."""

    question: Question = field(default_factory=Question)
    unread: list[_Unread] = field(default_factory=list)


def reviewed_column(question_id: str | None) -> str:
    return f"{'predicted' if question_id is None else question_id}_reviewed"


class Gold:
    def __init__(self, specs: Iterable[str], read_as: str | None, files: dict[str, list[Row]] | None = None) -> None:
        """Each spec is FIELD or QUESTION=FIELD. `files` has further rows by id, whose values beat the manifest's."""
        pairs = (spec.rpartition("=") for spec in specs)
        self._fields = {question or None: name.strip().lower() for question, _, name in pairs}
        self._read_as, self._files, self.is_named = read_as, files or {}, bool(self._fields or files)
        self._file_ids = pa.array(list(self._files), pa.string())
        self._spellings = lru_cache(maxsize=4096)(self._find_spellings)
        self.seen_fields: dict[str, None] = {}
        self.unknown_ids = set(self._files)

    def has_value(self, row: Row) -> bool:
        cell = self._cell(row["question_id"], row["metadata"], row["id"])
        return any(each is not None for each in cell.values.values())

    def has_field(self, row: Row) -> bool:
        return bool(self._cell(row["question_id"], row["metadata"], row["id"]).values)

    def questions(self, tables: Iterable[pa.Table]) -> Questions:
        """Each question has one gold field: the first of the usual ones that any of its rows has."""
        present: dict[str | None, set[str]] = defaultdict(set)
        fields: dict[tuple[str | None, str], _Field] = defaultdict(_Field)
        for table in tables:
            names = column_of(table, "question_id")
            for rows in grouped(codes_of(names)):
                name, own = names[rows[0]].as_py(), table if len(rows) == len(table) else table.take(rows)
                cells, cell_of = self._cells(name, own)
                present[name] |= {each for cell in cells for each in cell.values}
                for gold in (self._usual(name, present[name]), _REVIEWED):
                    has = np.array([x.values.get(gold) is not None for x in cells])
                    has &= np.array([gold == _REVIEWED or _REVIEWED not in x.values for x in cells])
                    if has.any():
                        self._add(fields[name, gold], name, gold, own, cells, cell_of, has[cell_of])
        questions: Questions = defaultdict(Question)
        for name, found in present.items():
            for gold in (each for each in (self._usual(name, found), _REVIEWED) if (name, each) in fields):
                questions[name].include(self._resolved(fields.pop((name, gold))))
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
        return [GOLD] if self._fields else [GOLD, (question_id or "").lower(), *GOLD_FIELDS]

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
        for other in self._files.get(request_id or "", ()):  # A review's file also has the manifest's own columns.
            self.unknown_ids.discard(request_id or "")
            plain = self.values_of(question_id, other).values() if self._fields or REVIEW_ID not in other else ()
            reviews[:0] = [other.get(reviewed_column(question_id).lower()), *plain]
        for each in reversed(reviews):
            if each not in (None, ""):
                values[_REVIEWED] = each
        return _Cell(values, metadata.get(SEEN) is True, metadata.get(OPTION_LABELS, []))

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
    ) -> None:
        question, kept = to.question, table.select([each for each in KEPT if each in table.schema.names])
        question.fields.add(name.removeprefix("_") if name in (GOLD, _REVIEWED) else name)
        question.errors += int((has_gold & has_value(table["status"], "error")).sum())
        question.stale += int((has_gold & has_value(table["status"], STALE)).sum())
        is_ok, is_seen = has_gold & has_value(table["status"], "ok"), np.array([x.is_seen for x in cells])[cell_of]
        question.seen += int((is_ok & is_seen).sum())
        is_judged, is_decision = is_ok & ~is_seen, has_value(table["kind"], "decision")

        if len(rows := np.flatnonzero(is_judged & ~is_decision)):
            golds = {at: acceptable_texts(cells[at].values[name]) for at in np.unique(cell_of[rows]).tolist()}
            own, texts = [golds[at] for at in cell_of[rows].tolist()], strings_of(table["text"].take(rows))
            is_exact, f1 = zip(*(match_of(x or "", tuple(y)) for x, y in zip(texts, own, strict=True)), strict=True)
            about = kept.take(rows)
            if "acceptable" in kept.schema.names:
                about = about.drop_columns("acceptable").append_column("acceptable", pa.array(own))
            question.texts.append(Texts(question_id, about, np.array(is_exact), np.array(f1)))

        judged, choices = np.flatnonzero(is_judged & is_decision), column_of(table, "choices")
        widths, is_multi = lengths_of(choices), has_value(table["type"], MULTI_LABEL)
        for rows in (judged[each] for each in grouped(widths[judged], is_multi[judged])):
            block = _decisions(question_id, table, kept, rows, int(widths[rows[0]]), bool(is_multi[rows[0]]))
            firsts, case_of = distinct(cell_of[rows], block.set_of)
            sets, own_cells = block.option_sets.to_pylist(), [cells[at] for at in cell_of[rows[firsts]]]
            cases = [(cell, sets[at]) for cell, at in zip(own_cells, block.set_of[firsts], strict=True)]
            to.unread.append(_Unread(block, _narrow(case_of), *self._read(name, cases, block.beliefs.is_multi_label)))

    def _read(
        self, name: str, cases: list[tuple[_Cell, list[str]]], is_multi_label: bool
    ) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
        values = [x.values[name] if self._read_as else through_labels(x.values[name], x.labels, y) for x, y in cases]
        nothing, options, unmatched = [-1] * (len(cases[0][1]) if is_multi_label else 1), {}, {}
        for way in [self._read_as] if self._read_as else READINGS:
            found = [right_options(x, y, is_multi_label, way) for x, (_, y) in zip(values, cases, strict=True)]
            options[way] = np.array([each or nothing for each in found], np.int16)
            unmatched[way] = list(dict.fromkeys(str(x) for x, y in zip(values, found, strict=True) if y is None))[:3]
        return options, unmatched

    def _resolved(self, found: _Field) -> Question:
        """All of a question's values are read in one way: the first of those that explain the most."""
        question, unread = found.question, found.unread
        if not unread:
            return question
        counts = {way: sum(int((x.options[way][x.case_of, 0] >= 0).sum()) for x in unread) for way in unread[0].options}
        best = max(counts, key=counts.__getitem__)
        if (
            best == "text"
            and 0 < counts[best] == counts.get("index")
            and starts_with_yes(unread[0].block.row(0)["choices"])
        ):
            raise Refusal(
                "the gold values 0 and 1 may count the options, or mean no and yes; give --gold-as index or text"
            )
        for block, case_of, options, unmatched in unread:
            block = replace(block, gold=options[best][case_of])
            matched = np.flatnonzero(block.gold[:, 0] >= 0)
            kept = [block] if len(matched) == len(block) else [block.take(matched)] * bool(len(matched))
            question.include(Question(set(), best, kept, [], len(block) - len(matched), unmatched[best]))
        return question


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
