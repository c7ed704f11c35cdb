"""Reads Arrow IPC files and streams."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchrun.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.manifests.record import Fields, Place, Record

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 256
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, OverflowError, KeyError, TypeError)


def read_all(path: Path) -> Iterator[Record]:
    for start, rows in _slices(path):
        for offset, fields in enumerate(_to_fields(rows), start):
            yield Place(offset + 1, offset + 1, offset), fields


def read_at(path: Path, places: Iterable[Place]) -> Iterator[Record]:
    """`places` must be in file order."""
    wanted = iter(places)
    place = next(wanted, None)
    for start, rows in _slices(path):
        if place is None:
            return
        converted = _to_fields(rows) if place.offset < start + len(rows) else []
        while place is not None and place.offset < start + len(rows):
            yield place, converted[place.offset - start]
            place = next(wanted, None)


def _slices(path: Path) -> Iterator[tuple[int, pa.RecordBatch]]:
    start = 0
    try:
        for batch in _batches(path):
            batch.validate()
            if len(set(batch.schema.names)) < batch.num_columns:
                raise Refusal(f"manifest {path} has two columns of the same name; rename one")
            for first in range(0, len(batch), _ROWS_AT_ONCE):
                yield start + first, batch.slice(first, _ROWS_AT_ONCE)
            start += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"manifest {path} is a damaged Arrow file (after row {start}): {one_line(error)}") from error


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:  # Not mapped: a mapped file that is cut short kills the process.
        is_file = file.read(len(FILE_MAGIC)) == FILE_MAGIC
        file.seek(0)
        if is_file:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def _to_fields(rows: pa.RecordBatch) -> list[Fields | RowError]:
    try:
        return rows.to_pylist(maps_as_pydicts="strict")
    except _CONVERSION_ERRORS:
        return [_one_row(rows, index) for index in range(len(rows))]


def _one_row(rows: pa.RecordBatch, index: int) -> Fields | RowError:
    fields = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        try:
            fields[name] = _one_value(column[index])
        except _CONVERSION_ERRORS as error:
            return RowError(ErrorCode.UNREADABLE_LINE, name, f"cannot be read ({one_line(error)}); mend the value")
    return fields


def _one_value(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py(maps_as_pydicts="strict")
    except _CONVERSION_ERRORS:
        return scalar.cast(pa.string()).as_py()  # Such as a time in nanoseconds, which Python has no type for.
