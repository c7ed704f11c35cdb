"""What the reader of a format gives: fields as written, and their place in the file."""

from typing import Any, NamedTuple

from batchrun.errors import RowError


class Place(NamedTuple):
    line: int  # From 1. In an Arrow file, the row.
    position: int  # From 1, counting records only.
    offset: int  # Where its reader can find the record again.


Fields = dict[str, Any]
Record = tuple[Place, Fields | RowError]
