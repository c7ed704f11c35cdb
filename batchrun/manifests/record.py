"""What the reader of a format gives: fields as written, and their place in the file."""

from typing import Any

from batchrun.errors import RowError

ARROW_FILE_MAGIC = b"ARROW1"
PARQUET_MAGIC = b"PAR1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

Fields = dict[str, Any]
# The line from 1 (in an Arrow file, the row), and an offset at which the reader can find the record again.
Place = tuple[int, int]
Record = tuple[Place, Fields | RowError]


def folded(name: object) -> str:
    """The form in which names of fields and columns are compared."""
    return str(name).strip().lower()
