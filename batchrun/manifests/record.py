"""The types that the readers of all formats share with the parser.

A reader gives records. A record is one row of a table, or one JSON object, with its fields as they are written. It
comes with its place, which says where in the file it is.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from batchrun.core.errors import RowError

ARROW_FILE_MAGIC = b"ARROW1"
PARQUET_MAGIC = b"PAR1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

Fields = dict[str, Any]
# The line from 1 (in an Arrow file, the row), and an offset at which the reader can find the record again.
Place = tuple[int, int]
Record = tuple[Place, Fields | RowError]
Split = tuple[Fields, Fields, RowError | None]  # Of a record: our fields, its metadata, and what is wrong.
Item = TypeVar("Item")


class Notation(StrEnum):
    """What the kind of file says about how the numbers in its cells may be written."""

    PLAIN = "plain"
    SEMICOLONS = "semicolons"  # Such CSV is saved where the comma is the decimal mark, so 1.500 may be 1500.
    JSON = "json"  # It could have held a number as a number.


class Reader(Protocol):
    """Reads the records of one file."""

    unit: str  # What the format calls a record's place, such as "line".
    folder: Path | None = None  # What its paths are relative to, if not the file's own folder.
    implied: tuple[str, ...] = ()  # Fields that it adds for our sake, and that are not the table's own columns.
    notation: Notation = Notation.PLAIN

    def read_all(self) -> Iterator[Record]:
        """Yield every record, in order. One that cannot be read is a RowError."""

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        """Yield the records at these places, which must be in the file's order."""


class Hints(NamedTuple):
    """What a format may need to know of the job."""

    sought: Collection[str]  # A table's header is the first row that has one of these names.
    as_json: Collection[str]  # The columns whose cells hold JSON, and not text.
    names_classes: bool  # Whether a Hugging Face ClassLabel gives its name and not its number.
    encoding: str | None
    columns: list[str]  # The header that the file lacks.
    table: str | None  # The sheet of a workbook, or the list in a JSON object.
    warn: Callable[[str], None]
    layouts: dict[str, Any]  # By path: what a reader had to go through all of its file to learn.
    used: Collection[str] = ()  # The names that the job reads besides those sought. Two columns must not share one.
    is_manifest: bool = False  # Flags like --encoding apply to it, and a CSV export is read without its apostrophes.
    folders: Collection[Path] = ()  # Those that were given as manifests. The names of folders below may hold values.
    earlier_defaults: bool = False  # This and the next are those of the job's Reading.
    earlier_rules: bool = False

    def layout_of(self, path: Path) -> dict[str, Any]:
        """Return what is known of this file, for a reader to add to."""
        return self.layouts.setdefault(str(path), {})


class Source(NamedTuple):
    """The file that a record comes from. The fields after its name are its reader's."""

    name: str
    unit: str
    folder: Path
    implied: tuple[str, ...] = ()
    notation: Notation = Notation.PLAIN


class Asked(NamedTuple):
    """One question about a record, with its keys divided into request fields, checked settings and metadata."""

    id: str | None
    fields: Fields
    settings: Fields
    metadata: Fields
    error: RowError | None = None


class SplitColumns(NamedTuple):
    """What a task makes of some rows of a table, when its questions are the same for all of them.

    A row that is in neither `rows` nor `odd_rows` is left out by the task's `where`.
    """

    rows: list[int]  # The ordinary rows. The next three fields have an item for each of them.
    ids: Sequence[str | int | None]
    documents: Sequence[str]
    metadata: list[Sequence[str]]  # For each question, a column of JSON.
    odd_rows: list[int]  # Those that must be parsed one by one, such as a row that has an error.


def folded(name: object) -> str:
    """Return the form in which the names of fields and columns are compared."""
    return str(name).strip().lower()


def picked(items: Iterator[tuple[Place, Item]], places: Iterable[Place]) -> Iterator[tuple[Place, Item]]:
    """Yield the items at these places, for a file that can only be read from its start. Both must be in order."""
    for _, wanted_offset in places:
        for place, item in items:
            _, offset = place
            if offset >= wanted_offset:
                yield place, item
                break
