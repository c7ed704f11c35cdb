"""Small operations on the columns of Arrow tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_BETWEEN_ITEMS = "\0\x1f\uffff"


def without_surrogates(text: str) -> str:
    """Return text that Arrow can hold. Half of a surrogate pair becomes the replacement character."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def column_of(table: pa.Table, name: str) -> pa.Array:
    """In one piece."""
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def has_value(column: pa.Array | pa.ChunkedArray, value: object) -> np.ndarray:
    return pc.equal(column, value).fill_null(False).to_numpy(zero_copy_only=False)


def is_filled(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return column.is_valid().to_numpy(zero_copy_only=False)


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    field = table.field(name)
    values = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, field.type)
    return table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))


def with_cells(table: pa.Table, name: str, rows: np.ndarray, values: Any) -> pa.Table:
    """With other values in those rows of a column, if it has the column."""
    if name not in table.schema.names or not len(rows):
        return table
    column, sources = column_of(table, name), np.arange(len(table))
    values = values if isinstance(values, pa.Array) else pa.array(values)
    sources[rows] = len(table) + np.arange(len(rows))
    return with_column(table, name, pa.concat_arrays([column, values.cast(column.type)]).take(sources))


def codes_of(column: pa.Array) -> np.ndarray:
    """A small number for each value, null too. The values are texts, or lists of texts."""
    column = pc.binary_join(column, _BETWEEN_ITEMS) if pa.types.is_list(column.type) else column
    return column.dictionary_encode("encode").indices.to_numpy()


def distinct(*codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the combinations of up to three codes: a row that has each, in order, and each row's number among them."""
    joined = np.zeros(len(codes[0]), np.int64)
    for each in codes:
        joined = joined * (int(each.max(initial=0)) + 1) + each
    numbers = pa.array(joined).dictionary_encode().indices.to_numpy()  # They count up as they first occur.
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))
    return firsts, numbers


def grouped(*codes: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each combination, in order."""
    firsts, numbers = distinct(*codes)
    if len(firsts) == 1:
        yield np.arange(len(numbers))
    elif len(firsts):
        yield from np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
