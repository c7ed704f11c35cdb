"""Reads a compressed file, or the one file of a zip archive, as the bytes that it holds."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from batchrun.core.errors import Refusal

ZIP_MAGIC = b"PK\x03\x04"
DAMAGE_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_SUFFIXES = (".gz", ".zst", ".xz", ".bz2", ".zip")

Decompressor = Callable[[BinaryIO], Any]


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path


def is_archive(path: Path) -> bool:
    """Tell whether a zip file is a plain archive. A workbook is a zip file too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())
    except zipfile.BadZipFile:
        return path.suffix.lower() == ".zip"  # Either reader then says that it is damaged.


def _open_zstd(file: BinaryIO) -> Any:
    import pyarrow as pa  # Slow to import.

    return pa.CompressedInputStream(file, "zstd")


def _open_zip(file: BinaryIO) -> Any:
    archive = zipfile.ZipFile(file)
    # A Mac adds a hidden file for each one that it packs.
    names = [name for name in archive.namelist() if name[-1:] != "/" and not PurePosixPath(name).name.startswith(".")]
    if len(names) != 1:
        raise Refusal(f"manifest {file.name} is an archive of {len(names):,} files, and not of one table; unpack it")
    try:
        return archive.open(names[0])
    except RuntimeError as error:
        raise Refusal(f"manifest {file.name} has a password, or an unusual compression; unpack it") from error


# By how the file starts.
_DECOMPRESSORS: dict[bytes, Decompressor] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    ZIP_MAGIC: _open_zip,
}


def decompressor_of(path: Path) -> Decompressor | None:
    """Return None for a file that is not compressed."""
    with path.open("rb") as file:
        start = file.read(16)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)
