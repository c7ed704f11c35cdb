"""One reader for each format of file."""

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
_ARROW_MAGIC = (ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC)


def open_reader(path: Path, hints: Hints) -> Reader:
    """The format is told from the file's content. Only for a table does its name count too."""
    if path.is_dir():
        return FileRows(path)
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(_XLS_MAGIC) or (start.startswith(ZIP_MAGIC) and not is_archive(path)):
        from batchrun.manifests.formats.sheet import SheetRows

        return SheetRows(path, hints)
    if start.startswith(_ARROW_MAGIC):
        from batchrun.manifests.formats.arrow import ArrowRows  # pyarrow is slow to import.

        return ArrowRows(path, hints)
    text = _open_text(path, hints)
    if delimited.is_delimited(text, hints):
        return delimited.DelimitedRows(text, hints)
    return json_array.JsonArray(text) if json_array.is_array(text) else open_object(text, hints) or JsonLines(text)


def _open_text(path: Path, hints: Hints) -> TextFile:
    text = TextFile(path, hints.encoding)
    if text.first_bytes.startswith((ZIP_MAGIC, _XLS_MAGIC, *_ARROW_MAGIC)):
        raise Refusal(f"manifest {path} holds a workbook, an archive, or an Arrow or Parquet file; unpack it")
    if hints.earlier_defaults and not text.is_declared:
        layout = hints.layout_of(path)
        if "encoding" not in layout:
            layout["encoding"] = earlier_encoding(text, delimited.is_delimited(text, hints), hints)
        return TextFile(path, layout["encoding"])
    if "\0" in text.opening[:2]:
        raise Refusal(
            f"{path}, line 1 is not UTF-8 ({text.opening[:20]!r}); save it as UTF-8"
            + (", or name its encoding, like --encoding utf-16-le" if hints.is_manifest else "")
        )
    return text
