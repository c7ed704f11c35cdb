"""Streams the current rows into one file of another format."""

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

_ROWS_AT_ONCE = 4096
_JSON = msgspec.json.Encoder(enc_hook=str)
_CELL_TYPES = {str, int, float, Decimal, bool, NoneType}


def in_stored_order(folder: OutputFolder, stored: StoredIndex, columns: list[str] | None = None) -> Iterator[pa.Table]:
    return (table for _, table in stored.fetch(folder, stored.current, columns))


def ranks_with_first(places: np.ndarray, count: int) -> np.ndarray:
    """A permutation in which the entries at `places` come first, in that order."""
    ranks = np.full(count, -1)
    ranks[places] = np.arange(len(places))
    ranks[ranks < 0] = np.arange(len(places), count)
    return ranks


def in_order(folder: OutputFolder, stored: StoredIndex, ranks: np.ndarray, scratch: Path | None) -> Iterator[pa.Table]:
    """By `ranks`, a permutation with one item per current entry."""
    sorter = Sorter(len(ranks), stored.size, scratch)
    for chosen, table in stored.fetch(folder, stored.current):
        sorter.add(table, ranks[chosen])
    yield from sorter.tables()


def as_rows(tables: Iterable[pa.Table]) -> Iterator[Row]:
    return (row for rows in _as_python(tables) for row in rows)


def write_for_next_pass(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    """Write an Arrow stream in which columns of no one type stay as they are, for batchrun itself to read."""
    with pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_arrow(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    schema = _typed_schema(schema)
    dictionaries: dict[str, pa.Array] = {}
    with pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)) as writer:
        for table in tables:
            for batch in _typed_table(table, schema).to_batches():
                writer.write_batch(_with_growing_dictionaries(batch, dictionaries))


def _with_growing_dictionaries(batch: pa.RecordBatch, dictionaries: dict[str, pa.Array]) -> pa.RecordBatch:
    """An Arrow file's categories may only be added to. `dictionaries` has those so far, and is brought up to date."""
    for at, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type):
            column = batch.column(at)
            known = dictionaries.get(field.name, column.dictionary)
            categories = dictionaries[field.name] = pa.concat_arrays([known, column.dictionary]).unique()
            indices = pc.index_in(column.dictionary, categories).take(column.indices).cast(field.type.index_type)
            column = pa.DictionaryArray.from_arrays(indices, categories, ordered=field.type.ordered)
            batch = batch.set_column(at, field, column)
    return batch


def _write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    import pyarrow.parquet

    schema = _typed_schema(schema)
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_table(_typed_table(table, schema))


def _typed_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(map(own_values.typed_field, schema), schema.metadata)


def _typed_table(table: pa.Table, typed_schema: pa.Schema) -> pa.Table:
    return pa.table(list(map(own_values.typed_column, table.schema, table.columns)), typed_schema)


def write_json_lines(batches: Iterable[list[Row]], file: BinaryIO) -> None:
    for rows in batches:
        lines = _JSON.encode_lines(rows).decode()
        for separator in "\x85\u2028\u2029":  # Legal in JSON, but many readers split lines at them.
            lines = lines.replace(separator, f"\\u{ord(separator):04x}")
        file.write(lines.encode())


def _write_jsonl(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    json_names = [field.name for field in schema if own_values.holds_json(field)]
    write_json_lines((_with_given_values(rows, json_names) for rows in _as_python(tables)), file)


def _with_given_values(rows: list[Row], json_names: list[str]) -> list[Row]:
    """Change the rows so that these columns' JSON is written as it is, and a key that a row lacked stays absent."""
    for name in json_names:
        for row in rows:
            if row[name] is None:
                del row[name]
            else:
                row[name] = msgspec.Raw(row[name])
    return rows


def _write_csv(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    names = (name if name.isidentifier() else '"' + guarded(name).replace('"', '""') + '"' for name in schema.names)
    file.write(codecs.BOM_UTF8 + ",".join(names).encode() + b"\r\n")  # Excel needs the BOM to read UTF-8.
    for columns in _cell_columns(tables):
        safe_columns = [[guarded(cell) if type(cell) is str else cell for cell in column] for column in columns]
        text = io.StringIO()
        # All text is quoted, so that a spreadsheet which splits at semicolons finds no new cell in it.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*safe_columns, strict=True))
        file.write(text.getvalue().encode())


def _write_xlsx(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    from batchrun.io.xlsx import write_workbook

    rows = (row for columns in _cell_columns(tables) for row in zip(*columns, strict=True))
    write_workbook(schema.names, rows, file)


def _cell_columns(tables: Iterable[pa.Table]) -> Iterator[list[list[Any]]]:
    """Yield the columns of some rows at a time. Each value is text, a number, a boolean or None."""
    for table in map(_convertible, tables):
        for batch in table.to_batches(_ROWS_AT_ONCE):
            yield [_cells(field, column) for field, column in zip(batch.schema, batch.columns, strict=True)]


def _cells(field: pa.Field, column: pa.Array) -> list[Any]:
    values = own_values.values_of(field, column)
    return values if _CELL_TYPES.issuperset(map(type, values)) else list(map(_cell, values))


def _cell(value: Any) -> Any:
    if type(value) in _CELL_TYPES:
        return value
    if isinstance(value, list | dict):
        return _JSON.encode(value).decode()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()  # As in JSON Lines.
    return cell_text(value)


def _as_python(tables: Iterable[pa.Table]) -> Iterator[list[Row]]:
    return (batch.to_pylist() for table in map(_convertible, tables) for batch in table.to_batches(_ROWS_AT_ONCE))


def _convertible(table: pa.Table) -> pa.Table:
    """Python has no type for nanoseconds, so those become text."""
    schema = pa.schema([each.with_type(_without_nanoseconds(each.type)) for each in table.schema])
    return table if schema == table.schema else table.cast(schema)


def _without_nanoseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _without_nanoseconds(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_without_nanoseconds(each.type)) for each in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_without_nanoseconds(kind.value_type))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    return pa.string() if getattr(kind, "unit", None) == "ns" else kind


WRITERS: dict[str, Callable[[Iterable[pa.Table], pa.Schema, BinaryIO], None]] = {
    "parquet": _write_parquet,
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "xlsx": _write_xlsx,
    "arrow": _write_arrow,
}
