"""The interface between the record parser and a task. A task says how the rows of a user's own table become requests.

The `tasks` package implements these protocols, for a task file and for --questions. A folded name is one that is
trimmed and in lower case.
"""

from collections.abc import Sequence
from typing import Protocol

from batchrun.core.requests import Condition, Request
from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Required
from batchrun.manifests.record import Fields, Notation, ParsedQuestion, Source, Split, SplitColumns
from batchrun.manifests.record_batch import Columns


class TaskCondition(Protocol):
    """A question's `if`."""

    def of_row(self, row: Fields, notation: Notation, earlier: Sequence[Request]) -> Condition:
        """Return the condition for a row, given the requests of its earlier questions, or raise RowError."""


class TaskQuestion(Protocol):
    """One question that a task asks of every row."""

    origin_suffix: str  # Messages append this to a row's file and line to name the question, like ", question 2".

    @property
    def condition(self) -> TaskCondition | None: ...

    def ask(self, row: Fields, notation: Notation) -> ParsedQuestion:
        """Return the question filled in for this row. If the row is invalid, the result's `error` says why."""

    def dummy_question(self) -> ParsedQuestion | None:
        """Return the question with dummy values for its row-dependent parts, to validate before the run, or None."""


class TaskRows(Protocol):
    """The part of a task that finds a row's id, its document and its metadata."""

    required: Required  # The columns that the table must have.
    sought: set[str]  # Folded names by which the table's header is recognised.
    shown_columns: list[str]  # Folded names of the columns that the model sees.

    def split(self, row: Fields, source: Source, origin: str) -> Split | None:
        """Return (fields with the id and document, metadata, error), or None if the task filters the row out."""


class ColumnSplitter(Protocol):
    """Does the work of `TaskRows` for many rows at once. Only a task whose questions never vary has one."""

    num_questions: int

    def split(self, columns: Columns, source: Source) -> SplitColumns | None:
        """Return the rows' ids, documents and metadata, or None if the rows must be parsed one by one."""


class RunnableTask(Protocol):
    """A task that has been compiled, and can be applied to rows."""

    @property
    def name(self) -> str:
        """The name of the task in messages."""

    @property
    def rows(self) -> TaskRows: ...

    @property
    def questions(self) -> Sequence[TaskQuestion]: ...

    @property
    def splitter(self) -> ColumnSplitter | None: ...


class TaskSource(Protocol):
    """A task as plain data, which can be hashed and pickled. Each parser compiles it once."""

    def compile(self, defaults: Fields, advice: Advice, earlier_rules: bool) -> RunnableTask:
        """Compile the task. Raise Refusal for an error that every row would have.

        `defaults` holds the settings from command-line flags, and `advice` shows warnings. `earlier_rules` selects the
        laxer input checks of releases up to 0.3.
        """
