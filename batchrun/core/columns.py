"""Small operations on the columns of Arrow tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The separator for joining a list of strings into one key. It is chosen so as not to occur in real text.
_ITEM_SEPARATOR = "\0\x1f\uffff"


def without_surrogates(text: str) -> str:
    """Replace each lone surrogate with U+FFFD, since Arrow strings must be valid UTF-8."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def column_of(table: pa.Table, name: str) -> pa.Array:
    """Return a table's column as one array, without a copy if it has a single chunk."""
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def has_value(column: pa.Array | pa.ChunkedArray, value: object) -> np.ndarray:
    """Return a boolean mask of the rows that equal `value`. A null equals nothing."""
    return pc.equal(column, value).fill_null(False).to_numpy(zero_copy_only=False)


def is_filled(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a boolean mask of the rows that are not null."""
    return column.is_valid().to_numpy(zero_copy_only=False)


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    """Return the table with new values in one of its columns, which keeps its type and position."""
    field = table.field(name)
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = pa.array(values, field.type)
    return table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))


def with_cells(table: pa.Table, name: str, rows: np.ndarray, values: Any) -> pa.Table:
    """Return the table with new values in some rows of a column. A table that lacks the column is returned as it is."""
    if name not in table.schema.names or not len(rows):
        return table
    column = column_of(table, name)
    if not isinstance(values, pa.Array):
        values = pa.array(values)
    # Arrow arrays are immutable. So append the new values to the old ones, and pick each row's value by index.
    old_and_new = pa.concat_arrays([column, values.cast(column.type)])
    sources = np.arange(len(table))
    sources[rows] = len(table) + np.arange(len(rows))
    return with_column(table, name, old_and_new.take(sources))


def codes_of(column: pa.Array) -> np.ndarray:
    """Dictionary-encode a column of strings, or of lists of strings, and return each row's integer code.

    Equal values get the same code, and null gets a code of its own.
    """
    if pa.types.is_list(column.type):
        column = pc.binary_join(column, _ITEM_SEPARATOR)
    return column.dictionary_encode(null_encoding="encode").indices.to_numpy()


def distinct(*codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the rows that are equal in all the given arrays from `codes_of`.

    Return the first row of each group, and each row's group number. Groups are numbered in order of first appearance.
    Pass at most three arrays: a row's codes are packed into one int64, which more could overflow.
    """
    combined = np.zeros(len(codes[0]), np.int64)
    for column_codes in codes:
        num_codes = int(column_codes.max(initial=0)) + 1
        combined = combined * num_codes + column_codes
    group_numbers = pa.array(combined).dictionary_encode().indices.to_numpy()
    # The highest number so far rises exactly at the first row of each group.
    highest_so_far = np.maximum.accumulate(group_numbers)
    first_rows = np.flatnonzero(np.diff(highest_so_far, prepend=-1))
    return first_rows, group_numbers


def grouped(*codes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the row numbers of each group that `distinct` finds, in order of first appearance."""
    first_rows, group_numbers = distinct(*codes)
    num_groups = len(first_rows)
    if num_groups == 1:
        yield np.arange(len(group_numbers))
    elif num_groups > 1:
        rows_by_group = np.argsort(group_numbers, kind="stable")
        group_ends = np.bincount(group_numbers).cumsum()
        yield from np.split(rows_by_group, group_ends[:-1])
