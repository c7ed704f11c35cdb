"""Streams the current rows into one file of another format."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA, Row
from batchrun.io.stored import StoredIndex
from batchrun.io.tables import Sorter

_ROWS_AT_ONCE = 4096
_JSON = msgspec.json.Encoder(enc_hook=str)
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)*")
# With the full-width forms, which some spreadsheets accept too.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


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


def _write_arrow(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    with pa.ipc.new_file(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)


def write_json_lines(batches: Iterable[list[Row]], file: BinaryIO) -> None:
    for rows in batches:
        lines = _JSON.encode_lines(rows).decode()
        for separator in "\x85\u2028\u2029":  # Legal in JSON, but many readers split lines at them.
            lines = lines.replace(separator, f"\\u{ord(separator):04x}")
        file.write(lines.encode())


def _write_jsonl(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    write_json_lines(_as_python(tables), file)


def _write_csv(tables: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> None:
    names = (name if name.isidentifier() else '"' + _cell(name).replace('"', '""') + '"' for name in schema.names)
    file.write(codecs.BOM_UTF8 + ",".join(names).encode() + b"\r\n")  # Excel needs the BOM to read UTF-8.
    cell = _cell if schema.names[: len(SCHEMA)] == SCHEMA.names else _cell_or_number
    for rows in _as_python(tables):
        text = io.StringIO()
        # All text is quoted, so that a spreadsheet which splits at semicolons finds no new cell in it.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row.values()) for row in rows)
        file.write(text.getvalue().encode())


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")) else value
    if isinstance(value, list | dict):
        return _JSON.encode(value).decode()
    return value.isoformat() if isinstance(value, datetime) else value


def unescaped(cell: Any) -> Any:
    """A cell of our own CSV, as it was before it was kept from being a formula."""
    return cell[1:] if isinstance(cell, str) and _cell(cell[1:]) == cell != "" else cell


def _cell_or_number(value: Any) -> Any:
    """In a user's own table, read as text, -5 is a number and no formula."""
    return value if isinstance(value, str) and _NEGATIVE_NUMBER.fullmatch(value) else _cell(value)


def _as_python(tables: Iterable[pa.Table]) -> Iterator[list[Row]]:
    return (batch.to_pylist() for table in map(_convertible, tables) for batch in table.to_batches(_ROWS_AT_ONCE))


def _convertible(table: pa.Table) -> pa.Table:
    """Python has no type for nanoseconds, so those become text."""
    schema = pa.schema([each.with_type(_without_nanoseconds(each.type)) for each in table.schema])
    return table if schema == table.schema else table.cast(schema)


def _without_nanoseconds(kind: pa.DataType) -> pa.DataType:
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
    "arrow": _write_arrow,
}
