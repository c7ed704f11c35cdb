"""Reads the user's original columns from a manifest, unchanged, into Arrow tables with one row for each record.

`export --wide` puts the answers beside these columns.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, zip_longest
from typing import Any

import pyarrow as pa

from batchrun.core import own_values
from batchrun.core.errors import RowError
from batchrun.manifests.column_type import ColumnType
from batchrun.manifests.formats.arrow import FOLDER_KEY, ArrowRows
from batchrun.manifests.formats.delimited import DelimitedRows
from batchrun.manifests.formats.grid import Grid
from batchrun.manifests.formats.text import UNDECODED
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import Fields, Item, Reader

_ROWS_AT_ONCE = 4096


class OwnColumns:
    """The columns of all a manifest's files, under one schema.

    Typed files (Parquet and Arrow) keep their types, and CSV stays text. For other formats, and for a mixture, the
    types are inferred from the values. A column with mixed types holds each value as JSON (see `core/own_values.py`).
    """

    schema: pa.Schema
    tables: Callable[[], Iterator[pa.Table]]  # It yields all the records in order, a few thousand at a time.

    def __init__(self, manifest: Manifest) -> None:
        opened_files = map(manifest.open, range(len(manifest.paths)))
        self._readers = [reader for reader, _source in opened_files]
        self._typed_files = [reader for reader in self._readers if isinstance(reader, ArrowRows)]
        self._text_files = [reader for reader in self._readers if isinstance(reader, DelimitedRows)]
        are_all_typed = len(self._typed_files) == len(self._readers)
        are_all_text = len(self._text_files) == len(self._readers)

        common_schema = _common_schema(self._typed_files) if are_all_typed else None
        if common_schema is not None:
            self.schema = common_schema
            self.tables = self._typed_tables
        elif are_all_text:
            self.schema = self._text_schema()
            self.tables = self._text_tables
        else:
            self.schema = self._inferred_schema()
            self.tables = self._inferred_tables

    def _typed_tables(self) -> Iterator[pa.Table]:
        for file in self._typed_files:
            for batch in file.batches():
                present = dict(zip(batch.schema.names, batch.columns, strict=True))
                columns = [
                    present[field.name] if field.name in present else pa.nulls(len(batch), field.type)
                    for field in self.schema
                ]
                yield pa.table(columns, self.schema)

    def _text_schema(self) -> pa.Schema:
        """Return a column of text for each name in any of the files, in the order in which they first appear."""
        names = dict.fromkeys(name for file in self._text_files for name in file.own_columns())
        return pa.schema([own_values.mark_as_spreadsheet_column(pa.field(name, pa.string())) for name in names])

    def _text_tables(self) -> Iterator[pa.Table]:
        for file in self._text_files:
            column_indices = file.own_columns()
            for rows in _chunked(file.raw_record_cells()):
                cells_by_column = list(zip_longest(*rows))  # Rows may be shorter than the header.
                present = {
                    name: _text_column(cells_by_column[index])
                    for name, index in column_indices.items()
                    if index < len(cells_by_column)
                }
                empty = pa.nulls(len(rows), pa.string())
                yield pa.table([present.get(name, empty) for name in self.schema.names], self.schema)

    def _inferred_schema(self) -> pa.Schema:
        """Go through all the records, and return a field for each name that any of them has."""
        column_types: dict[str, ColumnType] = defaultdict(ColumnType)
        num_present = Counter[str]()
        num_records = 0
        for records in self._record_chunks():
            counts = Counter(name for record in records for name in record)
            for name in counts:
                column_types[name].add(_values_of(name, records))
            num_present += counts
            num_records += len(records)

        are_cells = all(isinstance(reader, Grid) for reader in self._readers)
        fields = [
            _inferred_field(name, column_type, is_sometimes_absent=num_present[name] < num_records, are_cells=are_cells)
            for name, column_type in column_types.items()
        ]
        return pa.schema(fields)

    def _inferred_tables(self) -> Iterator[pa.Table]:
        for records in self._record_chunks():
            if self.schema.names:
                yield pa.table([_inferred_column(field, records) for field in self.schema], self.schema)
            else:
                # To get a table with rows but no columns, create it with a dummy column and then drop that.
                yield pa.table({"": pa.nulls(len(records))}).select([])

    def _record_chunks(self) -> Iterator[list[Fields]]:
        return _chunked(record for reader in self._readers for record in _own_records(reader))


def _chunked(items: Iterator[Item]) -> Iterator[list[Item]]:
    """Yield the items in lists of up to `_ROWS_AT_ONCE`."""
    while chunk := list(islice(items, _ROWS_AT_ONCE)):
        yield chunk


def _common_schema(files: list[ArrowRows]) -> pa.Schema | None:
    """Return a schema with the columns of all these files, or None if they disagree on the type of a column."""
    first_batches = (next(file.batches(), None) for file in files)
    schemas = [batch.schema for batch in first_batches if batch is not None]
    try:
        common = pa.unify_schemas(schemas)
    except pa.ArrowException:
        return None
    fields = list(common)
    if len(schemas) > 1:
        fields = [_widened_field(field) for field in fields]
    metadata = dict(common.metadata or {})
    metadata.pop(FOLDER_KEY, None)  # This is batchrun's note of an input file's base folder, and not user data.
    if b"pandas" in metadata:
        partition_names = {name for file in files for name in file.partition}
        metadata[b"pandas"] = _pandas_metadata(metadata[b"pandas"], partition_names)
    return pa.schema(fields, metadata)


def _widened_field(field: pa.Field) -> pa.Field:
    """Widen a field so that it can hold this column's values from several files.

    It becomes nullable, since a file may lack the column. A dictionary gets int32 indices, since the files together
    may have more categories than a narrower index type can number.
    """
    if pa.types.is_dictionary(field.type):
        field = field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
    return field.with_nullable(True)


def _pandas_metadata(original: bytes, partition_names: set[str]) -> bytes:
    """Correct the pandas metadata of an input file where it does not fit our table and would make pandas fail."""
    try:
        description = json.loads(original)
        # If the DataFrame's column names were numbers or tuples, pandas would try to convert our names to those too.
        levels = description["column_indexes"]
        if len(levels) != 1 or levels[0]["pandas_type"] not in ("unicode", "object"):
            description["column_indexes"] = []
        # A partition column's values come from folder names like `language=en`, so they are always text.
        for column in description["columns"]:
            if column["name"] in partition_names:
                column.update(pandas_type="unicode", numpy_type="object", metadata=None)
    except (ValueError, LookupError, TypeError):
        return original
    return json.dumps(description).encode()


def _text_column(cells: Iterable[str | None]) -> pa.Array:
    """Return the cells as strings, with a null for each empty one."""
    texts = [cell or None for cell in cells]
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:  # A row has bytes that could not be decoded, which the reader kept as lone surrogates.
        return pa.array([_as_valid_unicode(text) for text in texts], pa.string())


def _as_valid_unicode(cell: Any) -> Any:
    return UNDECODED.sub("\ufffd", cell) if type(cell) is str else cell


def _own_records(reader: Reader) -> Iterator[Fields]:
    """Yield each record without the fields that the reader adds itself. Yield {} for an unreadable record."""
    if isinstance(reader, Grid):
        column_indices = reader.own_columns()
        for cells in reader.raw_record_cells():
            yield {name: _cell_at(cells, index) for name, index in column_indices.items()}
        return
    for _, record in reader.read_all():
        if isinstance(record, RowError):
            yield {}
        elif reader.implied:
            yield {name: value for name, value in record.items() if name not in reader.implied}
        else:
            yield record


def _cell_at(cells: list[Any], index: int) -> Any:
    if index >= len(cells) or cells[index] == "":
        return None
    return _as_valid_unicode(cells[index])


def _values_of(name: str, records: list[Fields]) -> list[Any]:
    """Return one column's values, with None for a missing value or NaN (which is the only value unequal to itself)."""
    values = [record.get(name) for record in records]
    return [value if value == value else None for value in values]


def _inferred_field(name: str, column_type: ColumnType, is_sometimes_absent: bool, are_cells: bool) -> pa.Field:
    """Return a field of the column's inferred type if that loses nothing, or else one that holds each value as JSON.

    `are_cells` says that all the files are spreadsheets or CSV.
    """
    exact_type = column_type.arrow_type()
    # In JSON a key that is absent differs from one that is null, and a typed column could not tell them apart.
    # Values such as dates cannot be stored as JSON, so their column stays typed.
    must_mark_absence = is_sometimes_absent and column_type.survives_json_round_trip and not are_cells
    if exact_type is not None and not must_mark_absence:
        field = pa.field(name, exact_type)
    else:
        # The JSON field also records the closest plain type, which is used when it is written to Parquet or Arrow.
        nearest_type = column_type.arrow_type(widens_integers=True)
        if nearest_type is None or not column_type.survives_json_round_trip:
            nearest_type = pa.string() if are_cells else pa.json_()
        field = own_values.json_field(name, nearest_type)
    return own_values.mark_as_spreadsheet_column(field) if are_cells else field


def _inferred_column(field: pa.Field, records: list[Fields]) -> pa.Array:
    name = field.name
    if not own_values.holds_json(field):
        return pa.array(_values_of(name, records), field.type)
    texts = [own_values.json_text(record[name]) if name in record else None for record in records]
    return pa.array(texts, field.type)
