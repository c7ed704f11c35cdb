"""Applies a task to many rows at once, as columns, if it asks the same questions about each row's document.

This is only a quicker way to what `rows.py` and `plain.py` do for one row. Whatever is out of the ordinary, such as an
empty document, makes a row "odd", and is left to them. So no message and no rule for a fault is repeated here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from batchrun.core.errors import RowError
from batchrun.core.requests import GOLD
from batchrun.manifests.advice import LONG_BESIDE_TEXT
from batchrun.manifests.record import Fields, Notation, Source, SplitColumns, folded
from batchrun.manifests.record_batch import Columns, take_rows
from batchrun.manifests.request_builder import ENCODING_ERRORS, LARGE_METADATA_BYTES, METADATA_ENCODER
from batchrun.tasks.plain import ColumnRows, PlainQuestion

if TYPE_CHECKING:  # These import jinja2.
    from batchrun.tasks.questions import TemplateQuestion
    from batchrun.tasks.rows import TemplateRows
    from batchrun.tasks.templates import Expression

_ODD = object()  # In a computed column: this row must be parsed on its own.


class _RowParts(NamedTuple):
    """What a task finds in the rows that it keeps. Any of the values may be _ODD."""

    ids: Sequence[Any]
    documents: Sequence[Any]
    metadata: Columns  # The cells that are stored with each answer. None stands for an absent one.
    question_metadata: list[Columns]  # For each question, what it adds to those. Here None is a value.


class _Splitter(ABC):
    """The steps that a task file and --questions share. It is the parser's `ColumnSplitter`."""

    def __init__(self, num_questions: int) -> None:
        self.num_questions = num_questions

    def split(self, columns: Columns, source: Source) -> SplitColumns | None:
        """Return the rows' ids, documents and metadata, or None if all must be parsed one by one."""
        if source.implied or not columns:
            return None
        kept_rows, odd_rows = self._kept_and_odd_rows(columns, source.notation)
        if len(kept_rows) < _num_rows(columns):
            columns = take_rows(columns, kept_rows)
        parts = self._parts_of(columns, source.notation)
        if parts is None:
            return None
        metadata = _encoded_metadata(parts, len(kept_rows))
        if metadata is None:
            return None

        odd = _odd_ids(parts.ids) | _odd_documents(parts.documents) | _odd_metadata(parts, metadata)
        odd |= _first_rows_with_long_texts(parts)
        if not odd:
            return SplitColumns(kept_rows, parts.ids, parts.documents, metadata, odd_rows)
        ordinary = [row for row in range(len(kept_rows)) if row not in odd]
        return SplitColumns(
            rows=_take(kept_rows, ordinary),
            ids=_take(parts.ids, ordinary),
            documents=_take(parts.documents, ordinary),
            metadata=[_take(column, ordinary) for column in metadata],
            odd_rows=sorted(odd_rows + _take(kept_rows, odd)),
        )

    def _kept_and_odd_rows(self, columns: Columns, notation: Notation) -> tuple[list[int], list[int]]:
        """Return the rows that the task asks about, and those for which it cannot tell."""
        return list(range(_num_rows(columns))), []

    @abstractmethod
    def _parts_of(self, columns: Columns, notation: Notation) -> _RowParts | None:
        """Return the parts of all these rows, or None if the columns are not of a kind that it handles."""


class TemplateSplitter(_Splitter):
    """Applies a task file. A plain `{{ column }}` is an operation on a column, and other Jinja runs for each row."""

    def __init__(self, rows: "TemplateRows", questions: "Sequence[TemplateQuestion]") -> None:
        super().__init__(len(questions))
        self._rows = rows
        self._questions = questions

    @staticmethod
    def suits(rows: "TemplateRows", questions: "Sequence[TemplateQuestion]") -> bool:
        """Return whether the task's requests differ from row to row only in a document of text."""
        if rows.document is None or rows.images or rows.omissions:
            return False
        return all(
            # A question with `seen` marks the rows that are among its examples.
            question.is_about_document and question.is_constant and "seen" not in question.fixed_fields
            for question in questions
        )

    def _kept_and_odd_rows(self, columns: Columns, notation: Notation) -> tuple[list[int], list[int]]:
        if self._rows.where is None:
            return super()._kept_and_odd_rows(columns, notation)
        verdicts = _for_each_row(self._rows.where.holds, columns, notation)
        kept_rows = [row for row, verdict in enumerate(verdicts) if verdict is True]
        odd_rows = [row for row, verdict in enumerate(verdicts) if verdict is _ODD]
        return kept_rows, odd_rows

    def _parts_of(self, columns: Columns, notation: Notation) -> _RowParts:
        metadata = {name: self._as_stored(name, column) for name, column in columns.items()}
        if self._rows.id is None:
            id_column = "id" if "id" in columns else next((name for name in columns if folded(name) == "id"), None)
            ids = [None] * _num_rows(columns) if id_column is None else columns[id_column]
            metadata.pop(id_column or "", None)
        else:
            ids = _values_of(self._rows.id, columns, notation)
            if None in ids:  # With an expression, a row does not fall back on its position.
                ids = [_ODD if row_id is None else row_id for row_id in ids]
        golds = [_gold_column(question, columns, notation) for question in self._questions]
        return _RowParts(ids, self._documents(columns, notation), metadata, golds)

    def _as_stored(self, name: str, column: Sequence[Any]) -> Sequence[Any]:
        """Return the column without the long cells that the prompt shows."""
        limit = self._rows.MAX_REPEATED_CHARACTERS
        if folded(name) not in self._rows.template_columns or _longest_text(column) <= limit:
            return column
        return [None if type(cell) is str and len(cell) > limit else cell for cell in column]

    def _documents(self, columns: Columns, notation: Notation) -> Sequence[Any]:
        template = self._rows.document
        assert template is not None
        parts = template.plain_parts()
        pieces = [_printed(part, columns) for part in parts or ()]
        texts = [piece for piece in pieces if piece is not None]
        if not parts or len(texts) < len(pieces):
            return _for_each_row(template, columns, notation)
        return texts[0] if len(texts) == 1 else list(map("".join, zip(*texts, strict=True)))


class PlainSplitter(_Splitter):
    """Applies --questions, whose id and document are one column each."""

    def __init__(self, rows: ColumnRows, questions: Sequence[PlainQuestion]) -> None:
        super().__init__(len(questions))
        self._roles = rows.columns.roles
        self._questions = questions

    def _parts_of(self, columns: Columns, notation: Notation) -> _RowParts | None:
        role_of_column = {name: self._roles[folded(name)] for name in columns if folded(name) in self._roles}
        has_nested_name = any("." in name for name in self._roles)
        if has_nested_name or sorted(role_of_column.values()) not in (["document"], ["document", "id"]):
            return None
        by_role = {role: columns[name] for name, role in role_of_column.items()}
        num_rows = _num_rows(columns)
        question_metadata: list[Columns] = [
            {name: [value] * num_rows for name, value in question.asked.metadata.items()}
            for question in self._questions
        ]
        return _RowParts(
            ids=by_role.get("id", [None] * num_rows),
            documents=by_role["document"],
            metadata={name: column for name, column in columns.items() if name not in role_of_column},
            question_metadata=question_metadata,
        )


def _for_each_row(compute: Callable[[Fields, Notation], Any], columns: Columns, notation: Notation) -> list[Any]:
    """Return a column that is computed a row at a time, with _ODD wherever that fails."""
    results = []
    for cells in zip(*columns.values(), strict=True):
        try:
            results.append(compute(dict(zip(columns, cells, strict=True)), notation))
        except RowError:
            results.append(_ODD)
    return results


def _plain_column(name: str | None, columns: Columns) -> Sequence[Any] | None:
    """Return the column of exactly this name, if it holds only texts, integers and gaps."""
    column = None if name is None else columns.get(name)
    return column if column is not None and _types_in(column) <= {str, int, NoneType} else None


def _values_of(expression: "Expression", columns: Columns, notation: Notation) -> Sequence[Any]:
    column = _plain_column(expression.column, columns)
    return _for_each_row(expression, columns, notation) if column is None else column


def _printed(part: Any, columns: Columns) -> Sequence[str] | None:
    """Return what a literal text or a column's reference puts into each document, or None if that takes Jinja."""
    if isinstance(part, str):
        return [part] * _num_rows(columns)
    column = _plain_column(part.name, columns)
    if column is None or _types_in(column) == {str}:
        return column
    return ["" if cell is None else str(cell) for cell in column]


def _gold_column(question: "TemplateQuestion", columns: Columns, notation: Notation) -> Columns:
    """Return the question's gold values under their key in the metadata, or nothing if it stores none."""
    if question.gold is None and question.unshown_gold_names is None:
        return {}
    column = _plain_column(question.gold.column, columns) if question.gold else None
    if column is not None:
        return {GOLD: column}
    askings = _for_each_row(question.ask, columns, notation)
    return {GOLD: [_ODD if asked.error else asked.metadata[GOLD] for asked in askings]}


def _encoded_metadata(parts: _RowParts, num_rows: int) -> list[Sequence[str]] | None:
    """Return each question's column of JSON, or None if some name or value cannot be written in this way."""
    encoded: list[Sequence[str]] = []
    for added_columns in parts.question_metadata:
        columns = [*parts.metadata.values(), *added_columns.values()]
        if not columns:
            encoded.append(["{}"] * num_rows)
            continue
        try:
            row_type = _metadata_type(tuple(parts.metadata), tuple(added_columns))
            lines = METADATA_ENCODER.encode_lines(list(map(row_type, *columns)))
        except ENCODING_ERRORS:
            return None
        encoded.append(lines.decode().split("\n")[:-1])
    return encoded


@lru_cache(maxsize=256)
def _metadata_type(cell_names: tuple[str, ...], added_names: tuple[str, ...]) -> Any:
    """Return a struct whose JSON has these keys. It is several times as quick to make and to encode as a dict.

    A cell that is None is left out, and an added value is not. msgspec raises ValueError for a name that it cannot use.
    """
    defaults = [None] * len(cell_names) + [msgspec.UNSET] * len(added_names)
    fields = [(f"field_{number}", Any, default) for number, default in enumerate(defaults)]
    keys = {f"field_{number}": name for number, name in enumerate((*cell_names, *added_names))}
    return msgspec.defstruct("Metadata", fields, rename=keys, omit_defaults=True, gc=False)


def _odd_ids(ids: Sequence[Any]) -> set[int]:
    """Return the rows whose id is not a text, an integer or absent."""
    if _types_in(ids) <= {str, int, NoneType} and "" not in ids:
        return set()
    return {row for row, row_id in enumerate(ids) if type(row_id) not in (str, int, NoneType) or row_id == ""}


def _odd_documents(documents: Sequence[Any]) -> set[int]:
    """Return the rows whose document is blank, or no text."""
    if _types_in(documents) == {str} and all(map(str.strip, documents)):
        return set()
    return {row for row, document in enumerate(documents) if type(document) is not str or not document.strip()}


def _odd_metadata(parts: _RowParts, encoded: list[Sequence[str]]) -> set[int]:
    """Return the rows whose gold value failed, or whose metadata is so large that their questions should share it."""
    odd = set()
    for added_columns in parts.question_metadata:
        for column in added_columns.values():
            if _ODD in column:
                odd |= {row for row, value in enumerate(column) if value is _ODD}
    if len(encoded) > 1:
        odd |= {row for row, text in enumerate(encoded[0]) if len(text) > LARGE_METADATA_BYTES}
    return odd


def _first_rows_with_long_texts(parts: _RowParts) -> set[int]:
    """Return, for each column of the metadata, the first row at which the user may have to be warned of it."""
    rows = set()
    for column in parts.metadata.values():
        if _longest_text(column) < LONG_BESIDE_TEXT:
            continue
        for row, (cell, document) in enumerate(zip(column, parts.documents, strict=True)):
            if type(cell) is str and type(document) is str and len(cell) >= max(LONG_BESIDE_TEXT, len(document)):
                rows.add(row)
                break
    return rows


def _longest_text(column: Sequence[Any]) -> int:
    """Return a length that no text in the column exceeds."""
    try:
        return max(map(len, filter(None, column)), default=0)
    except TypeError:  # It has numbers too.
        return max((len(cell) for cell in column if type(cell) is str), default=0)


def _types_in(column: Iterable[Any]) -> set[type]:
    return set(map(type, column))


def _num_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _take(column: Sequence[Any], rows: Iterable[int]) -> list[Any]:
    return list(map(column.__getitem__, rows))
