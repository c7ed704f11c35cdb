"""Reads Arrow IPC files and streams, and Parquet."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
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

FOLDER_KEY = b"batchrun.folder"  # In a copy of a table that we made: what its paths are relative to.
NOTATION_KEY = b"batchrun.notation"  # There too: that of the file which its cells came from.
_ROWS_AT_ONCE = 256
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, OverflowError, KeyError, TypeError)


class ArrowRows(Reader):
    unit = "row"

    def __init__(self, path: Path, hints: Hints) -> None:
        self._path = path
        self._hints = hints
        self.partition = _partition_of(path, hints.folders)
        for batch in islice(self.batches(), 1):
            metadata = batch.schema.metadata or {}
            if FOLDER_KEY in metadata:
                self.folder = Path(os.fsdecode(metadata[FOLDER_KEY]))
            if NOTATION_KEY in metadata:
                self.notation = Notation(metadata[NOTATION_KEY].decode())

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (rows for _, rows in self._slices())

    def read_all(self) -> Iterator[Record]:
        for start, rows in self._slices():
            for offset, fields in enumerate(self._fields_of(rows), start):
                yield (offset + 1, offset), fields

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        wanted = iter(places)
        place = next(wanted, None)
        for start, rows in self._slices(lambda end: place is not None and place[1] < end):  # noqa: B023
            chosen = []
            while place is not None and place[1] < start + len(rows):
                chosen.append(place)
                place = next(wanted, None)
            if len(chosen) == len(rows):
                yield from zip(chosen, self._fields_of(rows), strict=True)
            else:
                yield from ((each, self._fields_of(rows.slice(each[1] - start, 1))[0]) for each in chosen)
            if place is None:
                return

    def _slices(self, is_needed: Callable[[int], bool] = lambda end: True) -> Iterator[tuple[int, pa.RecordBatch]]:
        for start, rows in _slices(self._path, is_needed):
            for name, text in self.partition.items():
                if name not in rows.schema.names:
                    rows = rows.append_column(name, pa.repeat(pa.scalar(text, pa.string()), len(rows)))
            yield start, rows

    def _fields_of(self, rows: pa.RecordBatch) -> list[Fields | RowError]:
        records = _to_fields(_with_class_names(rows) if self._hints.names_classes else rows)
        for field in rows.schema:
            if own_values.holds_json(field) or own_values.holds_cells(field):
                values = self._as_first_read(field, rows[field.name])
                for record, value in zip(records, values, strict=True):
                    if isinstance(record, dict):
                        record[field.name] = value
        return records

    def _as_first_read(self, field: pa.Field, column: pa.Array) -> list[Any]:
        """Return the values of an earlier pass's own column as that pass read them from its manifest."""
        if own_values.holds_cells(field):
            texts = ("" if value is None else cell_text(value) for value in own_values.values_of(field, column))
            cells = [normalised_line_breaks(text).strip() or None for text in texts]
            is_json = folded(field.name) in self._hints.as_json
            return [parsed_cell(field.name, cell) for cell in cells] if is_json else cells
        if self._hints.earlier_rules:  # Earlier releases gave a second pass 1.0 for 1.
            return own_values.values_of(own_values.typed_field(field), own_values.typed_column(field, column))
        return own_values.values_of(field, column)


def _partition_of(path: Path, folders: Iterable[Path]) -> dict[str, str | None]:
    """Return the columns that Spark and pandas store only in the names of folders, like `language=en`."""
    folder = next((folder for folder in folders if path.is_relative_to(folder)), path.parent)
    values = {}
    for folder_name in path.relative_to(folder).parent.parts:
        name, _, text = os.fsencode(folder_name).decode(errors="replace").partition("=")
        if name and text:
            values[unquote(name)] = None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text)
    return values


def _slices(path: Path, is_needed: Callable[[int], bool]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """A row group of Parquet is passed over unless some row before its end is needed."""
    start = 0
    try:
        for batch in _batches(path, is_needed):
            if isinstance(batch, int):
                start += batch
                continue
            batch.validate()
            if len(set(batch.schema.names)) < batch.num_columns:
                raise Refusal(f"manifest {path} has two columns of the same name; rename one")
            for first in range(0, len(batch), _ROWS_AT_ONCE):
                yield start + first, batch.slice(first, _ROWS_AT_ONCE)
            start += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise Refusal(
            f"manifest {path} is a damaged Arrow or Parquet file (after row {start}): {one_line(error)}"
        ) from error


def _batches(path: Path, is_needed: Callable[[int], bool]) -> Iterator[pa.RecordBatch | int]:
    """A number stands for so many rows that were passed over."""
    with path.open("rb") as file:  # Not mapped: a mapped file that is cut short kills the process.
        magic = file.read(len(ARROW_FILE_MAGIC))
        file.seek(0)
        if magic == ARROW_FILE_MAGIC:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        elif magic.startswith(PARQUET_MAGIC):
            import pyarrow.parquet

            table, end = pyarrow.parquet.ParquetFile(file), 0
            for group in range(table.num_row_groups):
                end += (count := table.metadata.row_group(group).num_rows)
                yield from (
                    table.iter_batches(16 * _ROWS_AT_ONCE, [group], use_threads=False) if is_needed(end) else [count]
                )
        else:
            yield from pa.ipc.open_stream(file)


def _with_class_names(rows: pa.RecordBatch) -> pa.RecordBatch:
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        for name, feature in json.loads(rows.schema.metadata[b"huggingface"])["info"]["features"].items():
            if type(feature) is dict and feature.get("_type") == "ClassLabel":
                names = dict(enumerate(feature["names"]))  # -1 stands for no label.
                column = pa.array(map(names.get, rows[name].to_pylist()), pa.string())
                rows = rows.set_column(rows.schema.get_field_index(name), name, column)
    return rows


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
