"""Streams the current rows of an output folder into a single file, such as Parquet or CSV.

`in_stored_order` and `in_order` yield the rows as Arrow tables, and the functions in `WRITERS` write those tables.
`results/export.py` chooses the order and the writer.

A row is current unless a later version has replaced it. `StoredIndex.current` has one entry for each such row.

A user's column can mix types, which an Arrow column cannot. Such a "JSON column" holds each value as JSON text until it
is written (see `core/own_values.py`).
"""

import base64
import codecs
import csv
import io
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core import own_values
from batchrun.core.cells import cell_text, guarded
from batchrun.io.folder import OutputFolder
from batchrun.io.schema import Row
from batchrun.io.stored import StoredIndex
from batchrun.io.tables import Sorter

_ROWS_AT_ONCE = 4096  # Rows are converted in batches, since Python objects take far more memory than Arrow.
_JSON_ENCODER = msgspec.json.Encoder(enc_hook=str)
_CELL_TYPES = {str, int, float, Decimal, bool, NoneType}  # A spreadsheet cell holds these without conversion.
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"  # Legal in JSON, but many readers split lines at them.


def in_stored_order(folder: OutputFolder, stored: StoredIndex, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Yield the current rows, as one table for each of the folder's Arrow files."""
    for _, table in stored.fetch(folder, stored.current, columns):
        yield table


def ranks_with_first(places: np.ndarray, count: int) -> np.ndarray:
    """Return the output position (rank) of each of `count` entries.

    The entries at the indices `places` come first, in that order, and the rest follow in their original order. For
    example, places [2, 0] and count 4 give [1, 2, 0, 3].
    """
    ranks = np.full(count, -1)
    ranks[places] = np.arange(len(places))
    ranks[ranks < 0] = np.arange(len(places), count)
    return ranks


def in_order(folder: OutputFolder, stored: StoredIndex, ranks: np.ndarray, scratch: Path | None) -> Iterator[pa.Table]:
    """Yield the current rows, sorted so that the row of `stored.current[i]` is at position `ranks[i]`.

    The sort spills to a temporary file in the folder `scratch`.
    """
    sorter = Sorter(len(ranks), stored.size, scratch)
    for entry_indices, table in stored.fetch(folder, stored.current):
        sorter.add(table, ranks[entry_indices])
    yield from sorter.tables()


def as_rows(tables: Iterable[pa.Table]) -> Iterator[Row]:
    """Yield the tables' rows as dictionaries."""
    for batch in _convertible_batches(tables):
        yield from batch.to_pylist()


def write_for_next_pass(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    """Write an Arrow stream for another batchrun job to read as its input. JSON columns are written unchanged."""
    with pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_arrow(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    schema = _typed_schema(schema)
    dictionaries: dict[str, pa.Array] = {}
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_file(file, schema, options=options) as writer:
        for table in tables:
            for batch in _typed_table(table, schema).to_batches():
                writer.write_batch(_with_growing_dictionaries(batch, dictionaries))


def _with_growing_dictionaries(batch: pa.RecordBatch, dictionaries: dict[str, pa.Array]) -> pa.RecordBatch:
    """Re-encode a batch's dictionary columns, since an Arrow file can only extend a dictionary, not replace it.

    `dictionaries` maps each column's name to its categories so far, and is updated in place.
    """
    for column_index, field in enumerate(batch.schema):
        if not pa.types.is_dictionary(field.type):
            continue
        column = batch.column(column_index)
        earlier_categories = dictionaries.get(field.name, column.dictionary)
        categories = pa.concat_arrays([earlier_categories, column.dictionary]).unique()
        dictionaries[field.name] = categories
        old_to_new_code = pc.index_in(column.dictionary, categories)
        codes = old_to_new_code.take(column.indices).cast(field.type.index_type)
        encoded = pa.DictionaryArray.from_arrays(codes, categories, ordered=field.type.ordered)
        batch = batch.set_column(column_index, field, encoded)
    return batch


def _write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    import pyarrow.parquet

    schema = _typed_schema(schema)
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_table(_typed_table(table, schema))


def _typed_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema for a Parquet or Arrow file, in which each JSON column gets a type that fits all its values."""
    return pa.schema([own_values.typed_field(field) for field in schema], schema.metadata)


def _typed_table(table: pa.Table, typed_schema: pa.Schema) -> pa.Table:
    fields_and_columns = zip(table.schema, table.columns, strict=True)
    return pa.table([own_values.typed_column(field, column) for field, column in fields_and_columns], typed_schema)


def write_json_lines(batches: Iterable[list[Row]], file: BinaryIO) -> None:
    """Write each row as one line of JSON."""
    for rows in batches:
        lines = _JSON_ENCODER.encode_lines(rows).decode()
        for line_break in _UNICODE_LINE_BREAKS:
            lines = lines.replace(line_break, f"\\u{ord(line_break):04x}")
        file.write(lines.encode())


def _write_jsonl(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    json_columns = [field.name for field in schema if own_values.holds_json(field)]
    batches = (_with_raw_json(batch.to_pylist(), json_columns) for batch in _convertible_batches(tables))
    write_json_lines(batches, file)


def _with_raw_json(rows: list[Row], json_columns: list[str]) -> list[Row]:
    """Modify the rows in place so that the text in JSON columns is written verbatim, rather than as a string.

    A None in such a column means that the input row lacked the key, so the key is removed.
    """
    for name in json_columns:
        for row in rows:
            if row[name] is None:
                del row[name]
            else:
                row[name] = msgspec.Raw(row[name])
    return rows


def _write_csv(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    file.write(codecs.BOM_UTF8)  # Excel needs it to read UTF-8.
    header = ",".join(_csv_header_cell(name) for name in schema.names)
    file.write(f"{header}\r\n".encode())
    for columns in _cell_columns(tables):
        guarded_columns = [_guarded_cells(column) for column in columns]
        text = io.StringIO()
        # Quote all text, so that a spreadsheet which uses semicolons as separators does not split it into cells.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*guarded_columns, strict=True))
        file.write(text.getvalue().encode())


def _csv_header_cell(name: str) -> str:
    """Return a column name for the CSV header. Unless it is an identifier, guard it against formulas and quote it."""
    if name.isidentifier():
        return name
    escaped = guarded(name).replace('"', '""')
    return f'"{escaped}"'


def _guarded_cells(cells: list[Any]) -> list[Any]:
    """Prefix an apostrophe to each text cell that a spreadsheet would otherwise run as a formula."""
    return [guarded(cell) if type(cell) is str else cell for cell in cells]


def _write_xlsx(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    from batchrun.io.xlsx import write_workbook

    write_workbook(schema.names, _cell_rows(tables), file)


def _cell_rows(tables: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for columns in _cell_columns(tables):
        yield from zip(*columns, strict=True)


def _cell_columns(tables: Iterable[pa.Table]) -> Iterator[list[list[Any]]]:
    """Yield each batch of rows as a list of columns. Each value is text, a number, a boolean or None."""
    for batch in _convertible_batches(tables):
        yield [_cells(field, column) for field, column in zip(batch.schema, batch.columns, strict=True)]


def _cells(field: pa.Field, column: pa.Array) -> list[Any]:
    values = own_values.values_of(field, column)
    if _CELL_TYPES.issuperset(map(type, values)):  # This is a fast path, since most columns need no conversion.
        return values
    return [_cell(value) for value in values]


def _cell(value: Any) -> Any:
    """Return a value in a form that fits into one cell of a spreadsheet."""
    if type(value) in _CELL_TYPES:
        return value
    if isinstance(value, list | dict):
        return _JSON_ENCODER.encode(value).decode()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()  # The JSON Lines export encodes bytes in the same way.
    return cell_text(value)


def _convertible_batches(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    """Yield small batches that can be converted to Python values.

    Python's time types lack nanosecond precision, so values with that precision are cast to strings.
    """
    for table in tables:
        schema = pa.schema([_field_without_nanoseconds(field) for field in table.schema])
        if schema != table.schema:
            table = table.cast(schema)
        yield from table.to_batches(_ROWS_AT_ONCE)


def _field_without_nanoseconds(field: pa.Field) -> pa.Field:
    return field.with_type(_without_nanoseconds(field.type))


def _without_nanoseconds(data_type: pa.DataType) -> pa.DataType:
    """Replace nanosecond time types by string, and dictionary types by their value type, at any depth."""
    if pa.types.is_dictionary(data_type):
        return _without_nanoseconds(data_type.value_type)
    if pa.types.is_struct(data_type):
        return pa.struct([_field_without_nanoseconds(field) for field in data_type])
    if pa.types.is_list(data_type):
        return pa.list_(_field_without_nanoseconds(data_type.value_field))
    if pa.types.is_large_list(data_type):
        return pa.large_list(_field_without_nanoseconds(data_type.value_field))
    if getattr(data_type, "unit", None) == "ns":
        return pa.string()
    return data_type


# Maps the name of each export format to the function that writes it.
WRITERS: dict[str, Callable[[Iterable[pa.Table], pa.Schema, BinaryIO], None]] = {
    "parquet": _write_parquet,
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "xlsx": _write_xlsx,
    "arrow": _write_arrow,
}
