"""Reads a manifest that is an Arrow IPC file or stream, or Parquet.

A file's "partition" is the set of Hive-style columns that are stored only in folder names, as in
`language=en/part-0.parquet`.

A job can be a second pass over the results of an earlier job. Its manifest then holds columns that batchrun copied from
the first job's manifest. Metadata in the schema says how to read them back as the first job did.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from batchrun.core import own_values
from batchrun.core.cells import cell_text, normalised_line_breaks
from batchrun.core.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.manifests.formats.grid import parsed_cell
from batchrun.manifests.record import (
    ARROW_FILE_MAGIC,
    PARQUET_MAGIC,
    Fields,
    Hints,
    Notation,
    Place,
    Reader,
    Record,
    folded,
)

# batchrun sets these keys in the schema's metadata when it writes a copy of a user's table.
FOLDER_KEY = b"batchrun.folder"  # The folder that file paths in the table are relative to.
NOTATION_KEY = b"batchrun.notation"  # How the original file wrote its numbers. See `Notation`.

_ROWS_PER_SLICE = 256  # The number of rows that are converted to Python objects at a time.
_ROWS_PER_PARQUET_BATCH = 16 * _ROWS_PER_SLICE
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, OverflowError, KeyError, TypeError)

# A callback that takes a row index, and returns whether the caller still needs any row before that index.
NeedsRowBefore = Callable[[int], bool]


class _SkippedRows(NamedTuple):
    """A placeholder for a Parquet row group that was skipped, so that its rows are still counted."""

    num_rows: int


class ArrowRows(Reader):
    """Reads an Arrow or Parquet file. A row's `Place` is its number from 1 (for messages) and its index from 0."""

    unit = "row"

    def __init__(self, path: Path, hints: Hints) -> None:
        self._path = path
        self._hints = hints
        self.partition = _partition_of(path, hints.folders)
        first_batch = next(self.batches(), None)
        if first_batch is None:
            return
        metadata = first_batch.schema.metadata or {}
        if FOLDER_KEY in metadata:
            self.folder = Path(os.fsdecode(metadata[FOLDER_KEY]))
        if NOTATION_KEY in metadata:
            self.notation = Notation(metadata[NOTATION_KEY].decode())

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield all the rows as Arrow, with the partition's columns."""
        return (rows for _, rows in self._slices())

    def read_all(self) -> Iterator[Record]:
        for start, rows in self._slices():
            for index, fields in enumerate(self._records_of(rows), start):
                yield (index + 1, index), fields

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        remaining = iter(places)
        next_place = next(remaining, None)

        # This closure sees `next_place` advance in the loop below. `next_place[1]` is the next wanted row index.
        def needs_row_before(end: int) -> bool:
            return next_place is not None and next_place[1] < end

        for start, rows in self._slices(needs_row_before):
            end = start + len(rows)
            places_in_slice = []
            while next_place is not None and next_place[1] < end:
                places_in_slice.append(next_place)
                next_place = next(remaining, None)

            if len(places_in_slice) == len(rows):
                yield from zip(places_in_slice, self._records_of(rows), strict=True)
            else:
                for place in places_in_slice:
                    _, index = place
                    one_row = rows.slice(index - start, 1)
                    yield place, self._records_of(one_row)[0]
            if next_place is None:
                return

    def _slices(self, needs_row_before: NeedsRowBefore = lambda end: True) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield the file's slices as `_read_slices` does, with the partition's columns added."""
        for start, rows in _read_slices(self._path, needs_row_before):
            for name, text in self.partition.items():
                if name not in rows.schema.names:
                    column = pa.repeat(pa.scalar(text, pa.string()), len(rows))
                    rows = rows.append_column(name, column)
            yield start, rows

    def _records_of(self, rows: pa.RecordBatch) -> list[Fields | RowError]:
        """Return each row as Python values, or as the error that converting it gave."""
        named_rows = _with_class_names(rows) if self._hints.names_classes else rows
        records = _to_records(named_rows)
        for field in rows.schema:
            if own_values.holds_json(field) or own_values.is_spreadsheet_column(field):
                values = self._original_values(field, rows[field.name])
                for record, value in zip(records, values, strict=True):
                    if isinstance(record, dict):
                        record[field.name] = value
        return records

    def _original_values(self, field: pa.Field, column: pa.Array) -> list[Any]:
        """Return the values of a column that an earlier pass copied from its manifest, as that pass read them."""
        if own_values.is_spreadsheet_column(field):  # The column came from a CSV file or a workbook.
            cells = [_as_cell(value) for value in own_values.values_of(field, column)]
            if folded(field.name) in self._hints.as_json:
                return [parsed_cell(field.name, cell) for cell in cells]
            return cells
        if self._hints.earlier_rules:
            # Releases up to 0.3 cast the column to a single type, so a second pass could see 1 as 1.0.
            return own_values.values_of(own_values.typed_field(field), own_values.typed_column(field, column))
        return own_values.values_of(field, column)


def _as_cell(value: Any) -> str | None:
    """Return the value as the CSV reader would: as trimmed text, or None if it is empty."""
    if value is None:
        return None
    return normalised_line_breaks(cell_text(value)).strip() or None


def _partition_of(path: Path, manifest_folders: Iterable[Path]) -> dict[str, str | None]:
    """Return the columns that Spark and pandas store only in the names of folders, like `language=en`."""
    root = next((folder for folder in manifest_folders if path.is_relative_to(folder)), path.parent)
    partition = {}
    for folder_name in path.relative_to(root).parent.parts:
        valid_name = os.fsencode(folder_name).decode(errors="replace")  # A folder's name may not be valid UTF-8.
        column, _, text = valid_name.partition("=")
        if column and text:
            partition[unquote(column)] = None if text == _NULL_PARTITION else unquote(text)
    return partition


def _read_slices(path: Path, needs_row_before: NeedsRowBefore) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the file's rows in small slices, each with the index of its first row. Refuse a damaged file."""
    start = 0
    try:
        for batch in _read_batches(path, needs_row_before):
            if not isinstance(batch, _SkippedRows):
                batch.validate()
                if len(set(batch.schema.names)) < batch.num_columns:
                    raise Refusal(f"manifest {path} has two columns of the same name; rename one")
                for offset in range(0, batch.num_rows, _ROWS_PER_SLICE):
                    yield start + offset, batch.slice(offset, _ROWS_PER_SLICE)
            start += batch.num_rows
    except (pa.ArrowException, OSError) as error:
        raise Refusal(
            f"manifest {path} is a damaged Arrow or Parquet file (after row {start}): {one_line(error)}"
        ) from error


def _read_batches(path: Path, needs_row_before: NeedsRowBefore) -> Iterator[pa.RecordBatch | _SkippedRows]:
    """Yield the record batches of a file in any of the three formats."""
    # The file is not memory-mapped, because a mapped file that is cut short kills the process.
    with path.open("rb") as file:
        magic = file.read(len(ARROW_FILE_MAGIC))
        file.seek(0)
        if magic == ARROW_FILE_MAGIC:
            reader = pa.ipc.open_file(file)
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index)
        elif magic.startswith(PARQUET_MAGIC):
            yield from _read_parquet(file, needs_row_before)
        else:
            yield from pa.ipc.open_stream(file)


def _read_parquet(file: BinaryIO, needs_row_before: NeedsRowBefore) -> Iterator[pa.RecordBatch | _SkippedRows]:
    """Yield the batches of a Parquet file, and skip each row group in which no row is needed."""
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(file)
    end = 0
    for group in range(parquet.num_row_groups):
        num_rows = parquet.metadata.row_group(group).num_rows
        end += num_rows
        if needs_row_before(end):
            yield from parquet.iter_batches(batch_size=_ROWS_PER_PARQUET_BATCH, row_groups=[group], use_threads=False)
        else:
            yield _SkippedRows(num_rows)


def _with_class_names(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Return the rows with names in place of the numbers in each ClassLabel column of a Hugging Face dataset."""
    # Most files have no such metadata, and malformed metadata counts as none.
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        description = json.loads(rows.schema.metadata[b"huggingface"])
        features = description["info"]["features"]
        for name, feature in features.items():
            if type(feature) is dict and feature.get("_type") == "ClassLabel":
                class_names = dict(enumerate(feature["names"]))  # A dict, so that -1 (no label) finds no name.
                labels = [class_names.get(number) for number in rows[name].to_pylist()]
                rows = rows.set_column(rows.schema.get_field_index(name), name, pa.array(labels, pa.string()))
    return rows


def _to_records(rows: pa.RecordBatch) -> list[Fields | RowError]:
    """Convert all the rows at once, or else one by one, so that a bad value spoils only its own row."""
    try:
        return rows.to_pylist(maps_as_pydicts="strict")
    except _CONVERSION_ERRORS:
        return [_to_record(rows, index) for index in range(len(rows))]


def _to_record(rows: pa.RecordBatch, index: int) -> Fields | RowError:
    fields = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        try:
            fields[name] = _to_value(column[index])
        except _CONVERSION_ERRORS as error:
            return RowError(ErrorCode.UNREADABLE_LINE, name, f"cannot be read ({one_line(error)}); fix the value")
    return fields


def _to_value(scalar: pa.Scalar) -> Any:
    """Return the Python value, or text for one that Python has no type for, such as a time in nanoseconds."""
    try:
        return scalar.as_py(maps_as_pydicts="strict")
    except _CONVERSION_ERRORS:
        return scalar.cast(pa.string()).as_py()
