"""One reader for each format of file. A reader yields records as they are written, and knows nothing of requests."""

from pathlib import Path

from batchrun.core.errors import Refusal
from batchrun.manifests.formats import delimited, json_array
from batchrun.manifests.formats.compression import ZIP_MAGIC, is_archive
from batchrun.manifests.formats.earlier import earlier_encoding
from batchrun.manifests.formats.files import FileRows
from batchrun.manifests.formats.json_object import open_object
from batchrun.manifests.formats.jsonl import JsonLines
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, Hints, Reader

_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_ARROW_MAGICS = (ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC)
_MAGIC_BYTES = 8  # This is enough to hold the longest magic number.


def open_reader(path: Path, hints: Hints) -> Reader:
    """Return the reader for a file or a folder of documents.

    The format is detected from the file's content. The extension matters only for CSV, TSV and plain text.
    """
    if path.is_dir():
        return FileRows(path)
    with path.open("rb") as file:
        first_bytes = file.read(_MAGIC_BYTES)

    # These two readers are imported on demand, because their libraries are slow to import.
    if _is_workbook(path, first_bytes):
        from batchrun.manifests.formats.sheet import SheetRows

        return SheetRows(path, hints)
    if first_bytes.startswith(_ARROW_MAGICS):
        from batchrun.manifests.formats.arrow import ArrowRows

        return ArrowRows(path, hints)

    text_file = _open_text(path, hints)
    if delimited.is_delimited(text_file, hints):
        return delimited.DelimitedRows(text_file, hints)
    if json_array.is_array(text_file):
        return json_array.JsonArray(text_file)
    return open_object(text_file, hints) or JsonLines(text_file)


def _is_workbook(path: Path, first_bytes: bytes) -> bool:
    if first_bytes.startswith(ZIP_MAGIC):
        return not is_archive(path)
    return first_bytes.startswith(_XLS_MAGIC)


def _open_text(path: Path, hints: Hints) -> TextFile:
    """Open the file in its encoding, and refuse it if it is clearly not text."""
    text_file = TextFile(path, hints.encoding)
    # These bytes are decompressed, so this catches a file like data.parquet.gz.
    if text_file.first_bytes.startswith((ZIP_MAGIC, _XLS_MAGIC, *_ARROW_MAGICS)):
        raise Refusal(f"manifest {path} holds a workbook, an archive, or an Arrow or Parquet file; unpack it")

    # If release 0.3 or older began the output folder and --encoding is not given, guess the encoding as it did.
    if hints.earlier_defaults and not text_file.has_explicit_encoding:
        layout = hints.layout_of(path)  # This caches the guess, which may read the whole file.
        if "encoding" not in layout:
            is_table = delimited.is_delimited(text_file, hints)
            layout["encoding"] = earlier_encoding(text_file, is_table, hints)
        return TextFile(path, layout["encoding"])

    # UTF-16 or UTF-32 without a byte-order mark has a zero in one of its first two bytes.
    if "\0" in text_file.opening[:2]:
        remedy = "save it as UTF-8"
        if hints.is_manifest:
            remedy += ", or name its encoding, like --encoding utf-16-le"
        raise Refusal(f"{path}, line 1 is not UTF-8 ({text_file.opening[:20]!r}); {remedy}")
    return text_file
