"""Consecutive records of one file, which can be accessed as rows or as columns.

Readers yield such batches so that the parser can work on whole columns, which is much quicker than a record at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, Protocol, runtime_checkable

import numpy as np

from batchrun.core.errors import RowError
from batchrun.manifests.record import Fields, Reader, Record

Columns = dict[str, Sequence[Any]]

_MAX_RECORDS = 256
_MAX_OFFSET_SPAN = 1 << 20  # A batch's file offsets span less than this. In a text file, offsets count bytes.


class RecordBatch:
    """Holds records with their line numbers and file offsets. Pass either `records` or `columns`; it provides both."""

    def __init__(
        self,
        lines: np.ndarray,
        offsets: np.ndarray,
        records: Sequence[Fields | RowError] | None = None,
        columns: Columns | None = None,
    ) -> None:
        self.lines = lines
        self.offsets = offsets
        self._records = records
        self._columns = columns

    @classmethod
    def of_records(cls, records: Sequence[Record]) -> "RecordBatch":
        """Build a batch from the ((line, offset), fields) pairs that `Reader.read_all` yields."""
        places = np.array([place for place, _ in records], np.int64).reshape(-1, 2)
        return cls(lines=places[:, 0], offsets=places[:, 1], records=[record for _, record in records])

    def __len__(self) -> int:
        return len(self.lines)

    def record(self, row: int) -> Fields | RowError:
        """Return one record's fields, or a RowError if it could not be read."""
        if self._records is not None:
            return self._records[row]
        return {name: column[row] for name, column in (self._columns or {}).items()}

    def records(self) -> Iterator[Fields | RowError]:
        """Yield every record."""
        return map(self.record, range(len(self)))

    def errors(self) -> list[tuple[int, RowError]]:
        """Return (row, error) for each record that could not be read."""
        return [(row, record) for row, record in enumerate(self._records or ()) if isinstance(record, RowError)]

    def names(self) -> list[str]:
        """Return the names of the fields that any of the records has."""
        if self._records is None:
            return list(self._columns or {})
        readable = [record for record in self._records if not isinstance(record, RowError)]
        return list(dict.fromkeys(name for record in readable for name in record))

    @cached_property
    def columns(self) -> Columns | None:
        """The records as columns. This is None if a record is unreadable, or if their keys or key orders differ."""
        if self._records is None:
            return self._columns
        readable = [record for record in self._records if not isinstance(record, RowError)]
        distinct_headers = set(map(tuple, readable))  # tuple(record) gives the record's keys, in order.
        if len(readable) < len(self) or len(distinct_headers) != 1:
            return None
        (names,) = distinct_headers
        return {name: list(map(itemgetter(name), readable)) for name in names}

    def take(self, rows: np.ndarray) -> "RecordBatch":
        """Return the records at these rows, which must be ascending and without duplicates."""
        if len(rows) == len(self):
            return self
        row_list = rows.tolist()
        if self._records is not None:
            return RecordBatch(self.lines[rows], self.offsets[rows], records=[self._records[row] for row in row_list])
        return RecordBatch(self.lines[rows], self.offsets[rows], columns=take_rows(self._columns or {}, row_list))


@runtime_checkable
class BatchReader(Protocol):
    """A reader that can produce batches directly, which is quicker than collecting single records."""

    def read_batches(self) -> Iterator[RecordBatch]:
        """Yield the same records as `read_all`."""


def read_batches(reader: Reader) -> Iterator[RecordBatch]:
    """Yield all the records of a file."""
    if isinstance(reader, BatchReader):
        return reader.read_batches()
    return in_batches(reader.read_all())


def in_batches(records: Iterable[Record]) -> Iterator[RecordBatch]:
    """Gather records into batches, limited both by the number of records and by their size in the file."""
    gathered: list[Record] = []
    first_offset = 0
    for record in records:
        (_, offset), _ = record
        is_too_large = gathered and offset - first_offset >= _MAX_OFFSET_SPAN
        if len(gathered) == _MAX_RECORDS or is_too_large:
            yield RecordBatch.of_records(gathered)
            gathered = []
        if not gathered:
            first_offset = offset
        gathered.append(record)
    if gathered:
        yield RecordBatch.of_records(gathered)


def take_rows(columns: Columns, rows: Sequence[int]) -> Columns:
    """Return each column's values at these rows."""
    return {name: list(map(column.__getitem__, rows)) for name, column in columns.items()}
