"""Decompresses a gzip, zstd, xz or bzip2 file, or a zip archive that contains a single file."""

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
# The decompressors raise these for a file that is damaged or cut short.
DAMAGE_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_COMPRESSION_SUFFIXES = (".gz", ".zst", ".xz", ".bz2", ".zip")
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}  # These files mark a zip as xlsx and ods respectively.
_MAGIC_BYTES = 16  # This is enough for the longest pattern in _DECOMPRESSORS.

# A function that takes an open compressed file, and returns a stream of the decompressed bytes.
Decompressor = Callable[[BinaryIO], Any]


def uncompressed_name(path: Path) -> Path:
    """Return the path without its compression suffix: data.csv for data.csv.gz."""
    if path.suffix.lower() in _COMPRESSION_SUFFIXES:
        return path.with_suffix("")
    return path


def is_archive(path: Path) -> bool:
    """Return whether a zip file is a plain archive rather than a workbook (xlsx and ods are zip files too)."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _WORKBOOK_MEMBERS.isdisjoint(archive.namelist())
    except zipfile.BadZipFile:
        # Guess from the extension. Whichever reader is chosen will report that the file is damaged.
        return path.suffix.lower() == ".zip"


def _open_zstd(file: BinaryIO) -> Any:
    import pyarrow as pa  # It is slow to import.

    return pa.CompressedInputStream(file, "zstd")


def _open_zip(file: BinaryIO) -> Any:
    """Open the only file in an archive, and refuse an archive that does not hold exactly one."""
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if _is_visible_file(name)]
    if len(names) != 1:
        raise Refusal(f"manifest {file.name} is an archive of {len(names):,} files, and not of one table; unpack it")
    try:
        return archive.open(names[0])
    except RuntimeError as error:
        raise Refusal(f"manifest {file.name} has a password, or an unusual compression; unpack it") from error


def _is_visible_file(member: str) -> bool:
    is_folder = member.endswith("/")
    is_hidden = PurePosixPath(member).name.startswith(".")  # macOS adds a hidden `._name` for each file it zips.
    return not is_folder and not is_hidden


# Each key is a regular expression for the first bytes of the file.
_DECOMPRESSORS: dict[bytes, Decompressor] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    ZIP_MAGIC: _open_zip,
}


def decompressor_of(path: Path) -> Decompressor | None:
    """Return the function that decompresses this file, or None if it is not compressed."""
    with path.open("rb") as file:
        first_bytes = file.read(_MAGIC_BYTES)
    for magic, decompressor in _DECOMPRESSORS.items():
        if re.match(magic, first_bytes):
            return decompressor
    return None
