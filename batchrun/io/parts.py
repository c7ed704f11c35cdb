"""The bytes of a part: an Arrow IPC file that carries its own checksum, in a place that plain readers ignore."""

import zlib
from pathlib import Path

import pyarrow as pa

from batchrun.io.schema import EARLIER_SCHEMAS, SCHEMA

_MARK = b"batchrun-crc32:"
_BLANK = b"0" * 8


def encode(table: pa.Table) -> bytearray:
    (batch,) = table.combine_chunks().to_batches() if len(table) else [pa.RecordBatch.from_pylist([], SCHEMA)]
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, SCHEMA) as writer:
        writer.write_batch(batch, custom_metadata={"checksum": _MARK + _BLANK})
    content = bytearray(sink.getvalue())
    at = content.index(_MARK) + len(_MARK)  # The batch's header comes before any user's text.
    content[at : at + len(_BLANK)] = _checksum(content, at)
    return content


def decode(content: bytes) -> pa.Table:
    """Raises ValueError if the part is damaged. One rewritten by another tool has no checksum to check.

    A part of an earlier format gets nulls for the columns that it lacks.
    """
    try:
        reader = pa.ipc.open_file(pa.py_buffer(content))
        has_checksum = reader.num_record_batches == 1 and reader.get_batch_with_custom_metadata(0).custom_metadata
        if has_checksum:
            at = content.index(_MARK) + len(_MARK)
            if content[at : at + len(_BLANK)] != _checksum(content, at):
                raise ValueError("its checksum is wrong")
        table = reader.read_all()
        if not any(map(table.schema.equals, [SCHEMA, *EARLIER_SCHEMAS])):
            raise ValueError("its columns are not those of batchrun's results")
        table.validate(full=not has_checksum)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(str(error)) from error
    for field in list(SCHEMA)[table.num_columns :]:
        table = table.append_column(field, pa.nulls(len(table), field.type))
    return table


def is_outdated(part: Path) -> bool:
    with part.open("rb") as file:
        return len(pa.ipc.open_file(file).schema) < len(SCHEMA)


def _checksum(content: bytes | bytearray, at: int) -> bytes:
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[at + len(_BLANK) :], zlib.crc32(view[:at]))
