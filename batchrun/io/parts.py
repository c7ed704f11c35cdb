"""Encodes and decodes a part: one of the Arrow IPC files that hold an output's rows.

A part holds one record batch. The batch's custom metadata, which generic Arrow readers ignore, holds a checksum and the
rows' identities (the model, software and hardware that produced them). The checksum covers every byte of the file
except its own digits.
"""

import base64
import json
import zlib
from pathlib import Path

import pyarrow as pa

from batchrun.io.identity import Identity
from batchrun.io.schema import EARLIER_SCHEMAS, SCHEMA

_CHECKSUM_PREFIX = b"batchrun-crc32:"
_CHECKSUM_LENGTH = 8  # The number of hexadecimal digits after the prefix.


class LaterFormat(ValueError):
    """A part has extra columns that were added by a newer release."""


def encode(table: pa.Table, identities: list[Identity]) -> bytearray:
    """Return the bytes of a part with these rows."""
    if len(table):
        (batch,) = table.combine_chunks().to_batches()
    else:
        batch = pa.RecordBatch.from_pylist([], SCHEMA)
    identity_lines = b"\n".join(identity.json for identity in identities)
    metadata = {
        "checksum": _CHECKSUM_PREFIX + b"0" * _CHECKSUM_LENGTH,  # The zeros are overwritten below.
        "identities": base64.b64encode(identity_lines),  # Base64 text can never contain the checksum prefix.
    }
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, SCHEMA) as writer:
        writer.write_batch(batch, custom_metadata=metadata)
    content = bytearray(sink.getvalue())
    span = _checksum_span(content)
    content[span] = _checksum(content, span)
    return content


def decode(content: bytes) -> tuple[pa.Table, list[Identity]]:
    """Return a part's rows and their identities, or raise ValueError if it is damaged.

    A part of an earlier format gets nulls for the columns that it lacks.
    """
    try:
        reader = pa.ipc.open_file(pa.py_buffer(content))
        metadata = _batch_metadata(reader)
        has_checksum = bool(metadata)  # A part that another tool has rewritten has none.
        if has_checksum:
            span = _checksum_span(content)
            if content[span] != _checksum(content, span):
                raise ValueError("its checksum is wrong")
        table = reader.read_all()
        _check_schema(table.schema, is_from_batchrun=has_checksum)
        table.validate(full=not has_checksum)  # A correct checksum makes the slow, full validation unnecessary.
    except (pa.ArrowException, OSError) as error:
        raise ValueError(str(error)) from error

    for field in list(SCHEMA)[table.num_columns :]:
        table = table.append_column(field, pa.nulls(len(table), field.type))
    identity_lines = base64.b64decode(metadata.get(b"identities", b"")).splitlines()
    return table, [Identity.from_stored(json.loads(line)) for line in identity_lines]


def _batch_metadata(reader: pa.ipc.RecordBatchFileReader) -> dict[bytes, bytes]:
    if reader.num_record_batches != 1:
        return {}
    return dict(reader.get_batch_with_custom_metadata(0).custom_metadata or {})


def _check_schema(schema: pa.Schema, is_from_batchrun: bool) -> None:
    has_extra_columns = len(schema) > len(SCHEMA) and schema.names[: len(SCHEMA)] == SCHEMA.names
    if has_extra_columns and is_from_batchrun:
        raise LaterFormat
    if not any(schema.equals(known_schema) for known_schema in (SCHEMA, *EARLIER_SCHEMAS)):
        raise ValueError("its columns are not those of batchrun's results")


def is_outdated(part: Path) -> bool:
    """Return whether a part lacks some columns of the current schema. Only its schema is read."""
    with part.open("rb") as file:
        return len(pa.ipc.open_file(file).schema) < len(SCHEMA)


def _checksum_span(content: bytes | bytearray) -> slice:
    """Return the position of the checksum's digits.

    A row's text may also contain the prefix, but the first match is the real one, since metadata precedes the data.
    """
    start = content.index(_CHECKSUM_PREFIX) + len(_CHECKSUM_PREFIX)
    return slice(start, start + _CHECKSUM_LENGTH)


def _checksum(content: bytes | bytearray, skipped: slice) -> bytes:
    """Return the CRC-32 of all bytes but the skipped ones, as hexadecimal digits."""
    view = memoryview(content)  # Slicing a memoryview does not copy the bytes.
    crc = zlib.crc32(view[: skipped.start])
    crc = zlib.crc32(view[skipped.stop :], crc)
    return b"%08x" % crc
