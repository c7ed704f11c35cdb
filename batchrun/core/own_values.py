"""Carries the values of the user's input columns through Arrow tables unchanged.

An Arrow column has a single type, but a column of a JSON Lines file or a workbook can mix types, such as 1 and "n/a".
So we store each value of such a column as JSON text, with null where a row lacks the key. The field's metadata marks
the column as JSON, and records the type to convert it to when writing a "typed file", meaning Parquet or Arrow.
"""

import base64
from typing import Any

import msgspec
import pyarrow as pa

# Keys of a field's metadata. They are stored in files, so they must not change.
_JSON_KEY = b"batchrun.json"
_CELLS_KEY = b"batchrun.cells"

_encode = msgspec.json.Encoder(enc_hook=str).encode
_decode = msgspec.json.Decoder().decode


def json_field(name: str, typed_as: pa.DataType) -> pa.Field:
    """Return the field of a column that holds its values as JSON text.

    `typed_as` is the column's type in a typed file. It is Arrow's JSON type if no ordinary type fits all the values.
    """
    # Arrow cannot serialise a type on its own, so wrap it in a schema with one unnamed field.
    serialized_type = pa.schema({"": typed_as}).serialize().to_pybytes()
    return pa.field(name, pa.string(), metadata={_JSON_KEY: base64.b64encode(serialized_type)})


def holds_json(field: pa.Field) -> bool:
    """Return whether the field was made by `json_field`."""
    return _JSON_KEY in (field.metadata or {})


def mark_as_spreadsheet_column(field: pa.Field) -> pa.Field:
    """Mark a column as coming from a CSV file or a workbook.

    If the export becomes the input of another job, that job then parses the values as cells, just as the first did.
    """
    return field.with_metadata((field.metadata or {}) | {_CELLS_KEY: b"true"})


def is_spreadsheet_column(field: pa.Field) -> bool:
    """Return whether the field was marked by `mark_as_spreadsheet_column`."""
    return _CELLS_KEY in (field.metadata or {})


def json_text(value: Any) -> str:
    """Encode a value as JSON. A value of a type that JSON lacks is encoded as a string."""
    return _encode(value).decode()


def values_of(field: pa.Field, column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return a column's values as the user gave them."""
    values = column.to_pylist()
    if holds_json(field):
        return [None if text is None else _decode(text) for text in values]
    return values


def typed_field(field: pa.Field) -> pa.Field:
    """Return the field to write to a Parquet or Arrow file. A JSON text column gets the type in its metadata."""
    if not holds_json(field):
        return field
    serialized_type = base64.b64decode(field.metadata[_JSON_KEY])
    data_type = pa.ipc.read_schema(pa.py_buffer(serialized_type)).types[0]
    typed = field.with_type(data_type)
    if data_type == pa.json_():
        return typed
    typed = typed.remove_metadata()
    return mark_as_spreadsheet_column(typed) if is_spreadsheet_column(field) else typed


def typed_column(field: pa.Field, column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert the column to the type that `typed_field` gives it."""
    if not holds_json(field):
        return column
    data_type = typed_field(field).type
    values = values_of(field, column)
    if data_type == pa.json_():
        texts = [None if value is None else json_text(value) for value in values]
        return pa.array(texts, pa.string()).cast(data_type)
    if data_type == pa.string():  # Keep strings and nulls as they are, and write any other value as JSON text.
        values = [value if value is None or type(value) is str else json_text(value) for value in values]
    return pa.array(values, data_type)
