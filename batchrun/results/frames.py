"""Converts an in-memory table to Arrow for `batchrun.label`, and appends the answer columns to the original table.

The table may be a pandas or Polars DataFrame, an Arrow table or a Hugging Face Dataset. pandas, Polars and `datasets`
are optional, so each is imported only if the table comes from it.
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
    """Return the table as Arrow, and a function that appends columns to the original table.

    Only the new columns are converted back from Arrow, so the original columns keep their types and their index.
    """
    rows, attach = _to_arrow(table)
    names = _distinct_names(rows.schema.names)
    # Renaming can drop the schema's metadata, so put it back.
    rows = rows.rename_columns(names).replace_schema_metadata(rows.schema.metadata)
    for position, name in enumerate(names):
        is_id_column = folded(name) == folded(id_column)  # `folded` trims and lower-cases a name.
        if is_id_column and not _can_be_id(rows.schema.types[position]):
            rows = rows.set_column(position, name, _as_text(rows[position].to_pylist()))
    return rows, attach


def _to_arrow(table: Any) -> tuple[pa.Table, Attach]:
    """Return the table as Arrow, and the function that appends columns to a table of its type."""
    if isinstance(table, pa.Table):
        return table, partial(_attached_to_arrow, table)
    if _is_instance(table, "polars", "DataFrame"):
        return table.to_arrow(), partial(_attached_to_polars, table)
    if _is_instance(table, "datasets", "Dataset"):
        rows = table.with_format("arrow")[:]
        # This metadata describes the Dataset's features, such as the class names of a ClassLabel.
        rows = rows.replace_schema_metadata(table.features.arrow_schema.metadata)
        return rows, partial(_attached_to_dataset, table)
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
    """Rename duplicate columns to "name (column 3)" and so on, so that a task that uses the ambiguous name fails."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} (column {position})" for position, name in enumerate(names, 1)]


def _can_be_id(data_type: pa.DataType) -> bool:
    """Return whether a job accepts ids of this type. Other ids, like UUIDs or dates, must be converted to text."""
    if pa.types.is_dictionary(data_type):
        return _can_be_id(data_type.value_type)
    is_text = pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)
    return is_text or pa.types.is_integer(data_type) or pa.types.is_floating(data_type)


def _from_pandas(frame: Any) -> pa.Table:
    """Convert a DataFrame to Arrow.

    The index becomes the leading columns, provided that all its levels are named and no name clashes with a column's.
    """
    columns = list(frame.items())
    index_names = frame.index.names
    if all(index_names) and set(frame.columns).isdisjoint(index_names):
        levels = [(name, frame.index.get_level_values(level)) for level, name in enumerate(index_names)]
        columns = levels + columns
    names = [without_surrogates(str(name)) for name, _ in columns]
    return pa.table([_column_from_pandas(column) for _, column in columns], names)


def _column_from_pandas(column: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a column to a built-in Arrow type if possible, and otherwise to the `str` of each value."""
    try:
        converted = pa.array(column, from_pandas=True)
    except _CONVERSION_ERRORS:
        converted = None
    if converted is not None and not _is_extension(converted.type):
        return converted
    # Retry from Python objects, after replacing what Arrow may reject: pandas's null values, and lone surrogates.
    values = column.tolist()
    for position in np.flatnonzero(column.isna()):
        values[position] = None
    try:
        converted = pa.array([_cleaned(value) for value in values], from_pandas=True)
    except _CONVERSION_ERRORS:
        return _as_text(values)
    return _as_text(values) if _is_extension(converted.type) else converted


def _is_extension(data_type: pa.DataType) -> bool:
    """Return whether this is an extension type, like pandas's Interval or Period, which only its library can read."""
    if pa.types.is_dictionary(data_type):
        return _is_extension(data_type.value_type)
    return isinstance(data_type, pa.BaseExtensionType)


def _cleaned(value: Any) -> Any:
    """Replace lone surrogates, which are not valid UTF-8, in a cell and in any lists or dicts nested in it."""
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

    # By default, pandas would turn integer and boolean columns that have nulls into floats and objects.
    nullable_types = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
    answers = added.to_pandas(types_mapper=nullable_types.get).set_axis(frame.index)
    # Pad the new names to the depth of a MultiIndex, or `concat` would flatten it into an index of tuples.
    if frame.columns.nlevels > 1:
        lower_levels = ("",) * (frame.columns.nlevels - 1)
        answers.columns = pandas.MultiIndex.from_tuples([(name, *lower_levels) for name in answers.columns])
    answers.columns.names = frame.columns.names
    answers.attrs = frame.attrs  # `concat` keeps `attrs` only if they are equal in all its inputs.
    return pandas.concat([frame, answers], axis=1)
