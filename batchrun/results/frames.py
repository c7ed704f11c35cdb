"""Turns a caller's table into Arrow that a job can read, and adds the answers to the original, for `label.py`.

The table may be pandas, Polars, Arrow or a Dataset. None of those libraries is imported unless the table is its own.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchrun.core.columns import without_surrogates
from batchrun.core.errors import Refusal
from batchrun.manifests.record import folded

Attach = Callable[[pa.Table], Any]  # Takes new columns, and returns the caller's table with them added.

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def opened_table(table: Any, id_column: str) -> tuple[pa.Table, Attach]:
    """Return the table's rows, and a function that adds columns to it.

    Only the new columns are converted back, so the user's own keep their types and their index.
    """
    rows, attach = _to_arrow(table)
    names = _distinct_names(rows.schema.names)
    rows = rows.rename_columns(names).replace_schema_metadata(rows.schema.metadata)
    for place, name in enumerate(names):
        if folded(name) == folded(id_column) and not _can_be_id(rows.schema.types[place]):
            rows = rows.set_column(place, name, _as_text(rows[place].to_pylist()))
    return rows, attach


def _to_arrow(table: Any) -> tuple[pa.Table, Attach]:
    """Convert the table in the way that its library needs."""
    if isinstance(table, pa.Table):
        return table, partial(_attached_to_arrow, table)
    if _is_instance(table, "polars", "DataFrame"):
        return table.to_arrow(), partial(_attached_to_polars, table)
    if _is_instance(table, "datasets", "Dataset"):
        rows = table.with_format("arrow")[:]
        return rows.replace_schema_metadata(table.features.arrow_schema.metadata), partial(_attached_to_dataset, table)
    if _is_instance(table, "pandas", "DataFrame"):
        return _from_pandas(table), partial(_attached_to_pandas, table)
    raise Refusal(
        f"table is a {type(table).__name__}; give a DataFrame of pandas or Polars, a pyarrow.Table or a Dataset"
    )


def _is_instance(table: Any, package: str, class_name: str) -> bool:
    """Return whether the table is of that package's class, without importing the package."""
    for base in type(table).__mro__:
        base_package, _, _ = base.__module__.partition(".")
        if base_package == package and base.__name__ == class_name:
            return True
    return False


def _distinct_names(names: list[str]) -> list[str]:
    """Number every column whose name is repeated, so that a task which uses that name is refused."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} (column {place})" for place, name in enumerate(names, 1)]


def _can_be_id(data_type: pa.DataType) -> bool:
    """Return whether a job takes such values as ids. Others, like a UUID or a date, are ids as text."""
    if pa.types.is_dictionary(data_type):
        return _can_be_id(data_type.value_type)
    is_text = pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)
    return is_text or pa.types.is_integer(data_type) or pa.types.is_floating(data_type)


def _from_pandas(frame: Any) -> pa.Table:
    """Return the frame's columns, after its index if every level of that has a name which no column has."""
    columns = list(frame.items())
    index_names = frame.index.names
    if all(index_names) and set(frame.columns).isdisjoint(index_names):
        levels = [(name, frame.index.get_level_values(level)) for level, name in enumerate(index_names)]
        columns = levels + columns
    names = [without_surrogates(str(name)) for name, _ in columns]
    return pa.table([_column_from_pandas(column) for _, column in columns], names)


def _column_from_pandas(column: Any) -> pa.Array | pa.ChunkedArray:
    """Return a column in Arrow's own types if it has one, and else as the text that pandas shows."""
    try:
        converted = pa.array(column, from_pandas=True)
    except _CONVERSION_ERRORS:
        converted = None
    if converted is not None and not _is_extension(converted.type):
        return converted
    # Try again from Python's values, without what Arrow stumbles over: pandas's nulls, and lone surrogates.
    values = column.tolist()
    for place in np.flatnonzero(column.isna()):
        values[place] = None
    try:
        converted = pa.array([_cleaned(value) for value in values], from_pandas=True)
    except _CONVERSION_ERRORS:
        return _as_text(values)
    return _as_text(values) if _is_extension(converted.type) else converted


def _is_extension(data_type: pa.DataType) -> bool:
    """Return whether it is a type like pandas's Interval or Period, which only its own library can read."""
    if pa.types.is_dictionary(data_type):
        return _is_extension(data_type.value_type)
    return isinstance(data_type, pa.BaseExtensionType)


def _cleaned(value: Any) -> Any:
    """Return a cell without lone surrogates, at any depth."""
    if isinstance(value, str):
        return without_surrogates(value)
    if isinstance(value, list | tuple):
        return [_cleaned(item) for item in value]
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    return value


def _as_text(values: list[Any]) -> pa.Array:
    return pa.array([None if value is None else without_surrogates(str(value)) for value in values], pa.string())


def _attached_to_arrow(table: pa.Table, added: pa.Table) -> pa.Table:
    schema = pa.schema([*table.schema, *added.schema], table.schema.metadata)
    return pa.table([*table.columns, *added.columns], schema)


def _attached_to_polars(frame: Any, added: pa.Table) -> Any:
    import polars

    return frame.hstack(polars.DataFrame(added))


def _attached_to_dataset(dataset: Any, added: pa.Table) -> Any:
    import datasets

    return datasets.concatenate_datasets([dataset, datasets.Dataset(added)], axis=1)


def _attached_to_pandas(frame: Any, added: pa.Table) -> Any:
    """Return the frame with the new columns, keeping its index, its column levels and its attributes."""
    import pandas

    nullable_types = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
    answers = added.to_pandas(types_mapper=nullable_types.get).set_axis(frame.index)
    if frame.columns.nlevels > 1:  # Plain names beside them would turn the caller's levels into tuples.
        lower_levels = ("",) * (frame.columns.nlevels - 1)
        answers.columns = pandas.MultiIndex.from_tuples([(name, *lower_levels) for name in answers.columns])
    answers.columns.names = frame.columns.names
    answers.attrs = frame.attrs  # They are kept only if both sides have the same.
    return pandas.concat([frame, answers], axis=1)
