"""The types that the readers of all formats share with the parser.

A reader yields records. A record is one row of a table, or one JSON object, with its fields as they are written. It
comes with its place, which is its location in the file. The parser later splits a record into the fields that batchrun
reads and the metadata that is copied to the results.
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
# A place is (line, offset). The line counts from 1, and in an Arrow file it is the row. The reader uses the offset to
# find the record again.
Place = tuple[int, int]
Record = tuple[Place, Fields | RowError]
Split = tuple[Fields, Fields, RowError | None]  # A split record is (batchrun's fields, metadata, error).
Item = TypeVar("Item")


class Notation(StrEnum):
    """What a file's format implies about text cells that look like numbers."""

    PLAIN = "plain"
    SEMICOLONS = "semicolons"  # CSV with semicolons comes from locales with a decimal comma, so 1.500 may be 1500.
    JSON = "json"  # JSON has a number type, so a string like "12" may really be meant as text.


class Reader(Protocol):
    """Reads the records of one file."""

    unit: str  # The word for a record's location in messages, such as "line".
    folder: Path | None = None  # Paths in the records are relative to this folder. None means the file's own folder.
    # The reader adds these fields itself, such as `document_path` for a folder of documents. They are not user columns.
    implied: tuple[str, ...] = ()
    notation: Notation = Notation.PLAIN
    trims_cells: bool = False  # Whether the white space around each value is dropped, as in a spreadsheet.

    def read_all(self) -> Iterator[Record]:
        """Yield every record, in order. An unreadable record has a RowError in place of its fields."""

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        """Yield the records at these places, which must be in the file's order."""


class Hints(NamedTuple):
    """The job's options that a reader may need."""

    sought: Collection[str]  # A table's header is the first row that has one of these names.
    as_json: Collection[str]  # The columns whose cells hold JSON, and not text.
    names_classes: bool  # Whether a Hugging Face ClassLabel gives its name and not its number.
    encoding: str | None
    columns: list[str]  # The column names from --columns, for a file without a header row.
    table: str | None  # The name of the sheet to read in a workbook, or of the list to read in a JSON object.
    warn: Callable[[str], None]
    # For each path, this caches facts that take a full pass over the file to find, such as its CSV quoting style.
    layouts: dict[str, Any]
    # The job reads these columns as well as `sought`. A table that has one of either twice is refused.
    used: Collection[str] = ()
    # The file is a manifest, as opposed to a file of gold answers, say. Flags like --encoding then apply to it. If it
    # is a CSV export of batchrun's, the apostrophes that stop spreadsheets from running cells as formulas are removed.
    is_manifest: bool = False
    # These folders were given as manifests. The names of their subfolders may hold column values, as in `language=en`.
    folders: Collection[Path] = ()
    earlier_defaults: bool = False  # Use the defaults of releases up to 0.3. See `ParseOptions` in `parser.py`.
    earlier_rules: bool = False  # Use the laxer input checks of those releases.

    def layout_of(self, path: Path) -> dict[str, Any]:
        """Return the cached facts about this file. A reader may add to the dict in place."""
        return self.layouts.setdefault(str(path), {})


class Source(NamedTuple):
    """The file that a record comes from. All attributes but `name` come from its `Reader`."""

    name: str
    unit: str
    folder: Path
    implied: tuple[str, ...] = ()
    notation: Notation = Notation.PLAIN
    trims_cells: bool = False


class ParsedQuestion(NamedTuple):
    """One question about a record, with its keys divided into request fields, checked settings and metadata."""

    id: str | None
    fields: Fields
    settings: Fields
    metadata: Fields
    error: RowError | None = None


class SplitColumns(NamedTuple):
    """The ids, documents and metadata of a batch of table rows, for a task that asks every row the same questions.

    A row that is in neither `rows` nor `odd_rows` was excluded by the task's `where` filter.
    """

    rows: list[int]  # The indices of the rows that were split in bulk. The columns below have one item for each.
    ids: Sequence[str | int | None]
    documents: Sequence[str]
    metadata: list[Sequence[str]]  # `metadata[question][i]` is the JSON metadata for `rows[i]`.
    odd_rows: list[int]  # The indices of the rows that must be parsed one by one, such as those with an error.


def folded(name: object) -> str:
    """Return the name trimmed and in lower case, which is how the names of fields and columns are compared."""
    return str(name).strip().lower()


def picked(items: Iterator[tuple[Place, Item]], places: Iterable[Place]) -> Iterator[tuple[Place, Item]]:
    """Yield the items at these places by skipping the others, for a file that cannot seek. Both are in file order."""
    for _, wanted_offset in places:
        for place, item in items:
            _, offset = place
            if offset >= wanted_offset:
                yield place, item
                break
