"""What the reader of a format gives: fields as written, and their place in the file."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from batchrun.errors import RowError

ARROW_FILE_MAGIC = b"ARROW1"
PARQUET_MAGIC = b"PAR1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

Fields = dict[str, Any]
# The line from 1 (in an Arrow file, the row), and an offset at which the reader can find the record again.
Place = tuple[int, int]
Record = tuple[Place, Fields | RowError]


class Reader(Protocol):
    unit: str  # What the format calls a record's place.

    def read_all(self) -> Iterator[Record]: ...

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        """`places` must be in file order."""


class Hints(NamedTuple):
    """What a format may need to know of the job."""

    sought: Collection[str]  # A table's header is the first row that has one of these names.
    as_json: Collection[str]  # Its columns that are not text.
    names_classes: bool  # Whether a Hugging Face ClassLabel gives its name and not its number.
    encoding: str | None
    warn: Callable[[str], None]


def folded(name: object) -> str:
    """The form in which names of fields and columns are compared."""
    return str(name).strip().lower()
