"""A fast path that applies a task to a batch of table rows column by column.

It serves tasks that ask the same questions about each row's document. To "split" a row is to extract its id, its
document and its metadata (the cells that are stored with its answers). A "gold" value is a row's known right answer.

The result is the same as that of `rows.py` and `plain.py`, which handle one row at a time. A row with anything unusual,
such as an empty document, is called "odd" and is left to them. So their error handling is not duplicated here.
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

_ODD = object()  # In a computed column, this marks a row that must be parsed individually.


class _RowParts(NamedTuple):
    """The columns extracted from the rows that pass the task's `where` filter. Any of the values may be _ODD."""

    ids: Sequence[Any]
    documents: Sequence[Any]
    metadata: Columns  # The cells that are stored with each answer. A cell that is None is omitted.
    question_metadata: list[Columns]  # The extra metadata of each question. Here None is stored, as JSON null.


class _Splitter(ABC):
    """The logic shared by task files and the --questions flag. It implements the parser's `ColumnSplitter` protocol."""

    def __init__(self, num_questions: int) -> None:
        self.num_questions = num_questions

    def split(self, columns: Columns, source: Source) -> SplitColumns | None:
        """Return the rows' ids, documents and metadata, or None if all must be parsed one by one."""
        # Implied columns are those that the reader adds itself, such as `document_path` for a folder of documents.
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

        # `odd` and `ordinary` are indices into `kept_rows`, whereas `odd_rows` holds indices into the original batch.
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
        """Return the rows that pass the task's `where` filter, and the rows on which that filter raises an error."""
        return list(range(_num_rows(columns))), []

    @abstractmethod
    def _parts_of(self, columns: Columns, notation: Notation) -> _RowParts | None:
        """Extract the ids, documents and metadata, or return None if the fast path cannot handle these columns."""


class TemplateSplitter(_Splitter):
    """Applies a task file. A plain `{{ column }}` is handled a column at a time, and other Jinja runs row by row."""

    def __init__(self, rows: "TemplateRows", questions: "Sequence[TemplateQuestion]") -> None:
        super().__init__(len(questions))
        self._rows = rows
        self._questions = questions

    @staticmethod
    def suits(rows: "TemplateRows", questions: "Sequence[TemplateQuestion]") -> bool:
        """Return whether the fast path applies: the rows' requests must differ only in the text of their document."""
        # `omissions` is a check that needs each row: it refuses a task that leaves out options, passages and the like.
        if rows.document is None or rows.images or rows.omissions:
            return False
        return all(
            # A question with `seen` has to flag each row that is among its few-shot examples or trained its probe.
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
        metadata = {name: self._without_long_prompt_cells(name, column) for name, column in columns.items()}
        if self._rows.id is None:
            id_column = "id" if "id" in columns else next((name for name in columns if folded(name) == "id"), None)
            ids = [None] * _num_rows(columns) if id_column is None else columns[id_column]
            metadata.pop(id_column or "", None)
        else:
            ids = _values_of(self._rows.id, columns, notation)
            if None in ids:  # An empty `id` expression is an error. The row's position is not used as a fallback.
                ids = [_ODD if row_id is None else row_id for row_id in ids]
        golds = [_gold_column(question, columns, notation) for question in self._questions]
        return _RowParts(ids, self._documents(columns, notation), metadata, golds)

    def _without_long_prompt_cells(self, name: str, column: Sequence[Any]) -> Sequence[Any]:
        """Replace long cells with None if a template uses this column, so that they are not stored with each answer."""
        limit = self._rows.MAX_REPEATED_CHARACTERS
        if folded(name) not in self._rows.template_columns or _longest_text(column) <= limit:
            return column
        return [None if type(cell) is str and len(cell) > limit else cell for cell in column]

    def _documents(self, columns: Columns, notation: Notation) -> Sequence[Any]:
        template = self._rows.document
        assert template is not None
        parts = template.plain_parts()  # These are literal strings and column references, or None for other Jinja.
        rendered_parts = [_render_part(part, columns) for part in parts or ()]
        text_columns = [column for column in rendered_parts if column is not None]
        needs_jinja = not parts or len(text_columns) < len(rendered_parts)
        if needs_jinja:
            return _for_each_row(template, columns, notation)
        if len(text_columns) == 1:
            return text_columns[0]
        return list(map("".join, zip(*text_columns, strict=True)))


class PlainSplitter(_Splitter):
    """Applies --questions, whose id and document are one column each."""

    def __init__(self, rows: ColumnRows, questions: Sequence[PlainQuestion]) -> None:
        super().__init__(len(questions))
        # This maps a lower-case column name to "id", "document" or "document_path".
        self._roles = rows.columns.roles
        self._questions = questions

    def _parts_of(self, columns: Columns, notation: Notation) -> _RowParts | None:
        role_of_column = {name: self._roles[folded(name)] for name in columns if folded(name) in self._roles}
        has_nested_name = any("." in name for name in self._roles)  # For example, --document-field post.body.
        has_simple_roles = sorted(role_of_column.values()) in (["document"], ["document", "id"])
        if has_nested_name or not has_simple_roles:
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
    """Return the column of exactly this name if it holds only strings, integers and None. Otherwise return None."""
    column = None if name is None else columns.get(name)
    return column if column is not None and _types_in(column) <= {str, int, NoneType} else None


def _values_of(expression: "Expression", columns: Columns, notation: Notation) -> Sequence[Any]:
    column = _plain_column(expression.column, columns)
    return _for_each_row(expression, columns, notation) if column is None else column


def _render_part(part: Any, columns: Columns) -> Sequence[str] | None:
    """Render a literal string or a column reference for every row. Return None if that needs Jinja."""
    if isinstance(part, str):
        return [part] * _num_rows(columns)
    column = _plain_column(part.name, columns)
    if column is None or _types_in(column) == {str}:
        return column
    return ["" if cell is None else str(cell) for cell in column]


def _gold_column(question: "TemplateQuestion", columns: Columns, notation: Notation) -> Columns:
    """Return the question's gold values under their key in the metadata, or nothing if it stores none."""
    # Without `gold`, `fallback_gold_names` may list fallback columns, like `label`, that the prompt does not show.
    if question.gold is None and question.fallback_gold_names is None:
        return {}
    column = _plain_column(question.gold.column, columns) if question.gold else None
    if column is not None:
        return {GOLD: column}
    asked_per_row = _for_each_row(question.ask, columns, notation)
    return {GOLD: [_ODD if asked.error else asked.metadata[GOLD] for asked in asked_per_row]}


def _encoded_metadata(parts: _RowParts, num_rows: int) -> list[Sequence[str]] | None:
    """Return, for each question, the metadata of every row as JSON. Return None if a name or value fails to encode."""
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
        encoded.append(lines.decode().split("\n")[:-1])  # The final newline leaves an empty last item.
    return encoded


@lru_cache(maxsize=256)
def _metadata_type(cell_names: tuple[str, ...], added_names: tuple[str, ...]) -> Any:
    """Return a struct type whose JSON has these keys. A struct is several times faster to build and encode than a dict.

    A None is omitted from the JSON for `cell_names`, but is written as null for `added_names`. msgspec raises
    ValueError for a name that it cannot use.
    """
    defaults = [None] * len(cell_names) + [msgspec.UNSET] * len(added_names)
    fields = [(f"field_{number}", Any, default) for number, default in enumerate(defaults)]
    keys = {f"field_{number}": name for number, name in enumerate((*cell_names, *added_names))}
    return msgspec.defstruct("Metadata", fields, rename=keys, omit_defaults=True, gc=False)


def _odd_ids(ids: Sequence[Any]) -> set[int]:
    """Return the rows whose id is an empty string, or is not a string, an integer or None."""
    if _types_in(ids) <= {str, int, NoneType} and "" not in ids:
        return set()
    return {row for row, row_id in enumerate(ids) if type(row_id) not in (str, int, NoneType) or row_id == ""}


def _odd_documents(documents: Sequence[Any]) -> set[int]:
    """Return the rows whose document is blank or is not a string."""
    if _types_in(documents) == {str} and all(map(str.strip, documents)):
        return set()
    return {row for row, document in enumerate(documents) if type(document) is not str or not document.strip()}


def _odd_metadata(parts: _RowParts, encoded: list[Sequence[str]]) -> set[int]:
    """Return the rows whose gold value raised an error, or whose metadata is large and is used by several questions.

    The row-by-row parser lets a row's questions share large metadata, rather than each holding a copy.
    """
    odd = set()
    for added_columns in parts.question_metadata:
        for column in added_columns.values():
            if _ODD in column:
                odd |= {row for row, value in enumerate(column) if value is _ODD}
    if len(encoded) > 1:
        odd |= {row for row, text in enumerate(encoded[0]) if len(text) > LARGE_METADATA_BYTES}
    return odd


def _first_rows_with_long_texts(parts: _RowParts) -> set[int]:
    """Return, for each metadata column, the first row with a text so long that it may be the intended document.

    These rows go to the row-by-row parser, which warns the user if the task does not use that column.
    """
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
    """Return an upper bound on the length of the strings in the column."""
    try:
        return max(map(len, filter(None, column)), default=0)
    except TypeError:  # Some cells, such as numbers, have no length.
        return max((len(cell) for cell in column if type(cell) is str), default=0)


def _types_in(column: Iterable[Any]) -> set[type]:
    return set(map(type, column))


def _num_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _take(column: Sequence[Any], rows: Iterable[int]) -> list[Any]:
    return list(map(column.__getitem__, rows))
