"""What the record parser needs of a task, which says how the rows of a user's own table become requests.

The `tasks` package implements these protocols, for a task file and for --questions. A folded name is one in lower case.
"""

from collections.abc import Sequence
from typing import Protocol

from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Required
from batchrun.manifests.record import Asked, Fields, Notation, Source, Split, SplitColumns
from batchrun.manifests.record_batch import Columns


class TaskQuestion(Protocol):
    """One question that a task asks of every row."""

    origin_suffix: str  # What a message adds to a row's file and line to name this question, like ", question 2".

    def ask(self, row: Fields, notation: Notation) -> Asked:
        """Return the question as it is asked of this row. A fault of the row is in the result's `error`."""

    def trial(self) -> Asked | None:
        """Return what is the same in every row, for a check before the run, or None if nothing can be checked."""


class TaskRows(Protocol):
    """The part of a task that finds a row's id, its document and its metadata."""

    required: Required  # The columns that the table must have.
    sought: set[str]  # Folded names by which the table's header is recognised.
    shown_columns: list[str]  # Folded names of the columns that reach the model.

    def split(self, row: Fields, source: Source, origin: str) -> Split | None:
        """Return the row's id and document, its metadata and its fault, or None if the task leaves the row out."""


class ColumnSplitter(Protocol):
    """Does the work of `TaskRows` for many rows at once. Only a task whose questions never vary has one."""

    num_questions: int

    def split(self, columns: Columns, source: Source) -> SplitColumns | None:
        """Return the rows' ids, documents and metadata, or None if all must be parsed one by one."""


class RunnableTask(Protocol):
    """A task that has been compiled, and can be applied to rows."""

    @property
    def name(self) -> str:
        """What a message calls the task."""

    @property
    def rows(self) -> TaskRows: ...

    @property
    def questions(self) -> Sequence[TaskQuestion]: ...

    @property
    def splitter(self) -> ColumnSplitter | None: ...


class TaskSource(Protocol):
    """A task as plain data, which can be hashed and pickled. Each parser compiles it once."""

    def compile(self, defaults: Fields, advice: Advice, earlier_rules: bool) -> RunnableTask:
        """Return the task ready for rows. Raise Refusal for a fault that would spoil every row."""
