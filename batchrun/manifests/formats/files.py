"""Reads a folder of documents as a table, with a row for each file."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, Place, Reader, Record

_TEXT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst"}
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff"}
DOCUMENT_SUFFIXES = _TEXT_SUFFIXES | _IMAGE_SUFFIXES | {".pdf"}


def files_below(folder: Path) -> list[Path]:
    """Return the sorted files at any depth, skipping hidden files, markers like _SUCCESS, and output folders."""

    def raise_error(error: OSError) -> None:
        raise error

    paths: list[Path] = []
    # Without `onerror`, the walk would silently skip a folder that it cannot read.
    for parent, folder_names, file_names in os.walk(folder, onerror=raise_error, followlinks=True):
        # The walk enters only the folders that stay in this list.
        folder_names[:] = [name for name in folder_names if not _is_ignored_folder(parent, name)]
        paths.extend(Path(parent, name) for name in file_names if not _is_ignored_file(name))
    return sorted(paths)


def _is_ignored_folder(parent: str, name: str) -> bool:
    if name.startswith(".") or name == "__MACOSX":
        return True
    return Path(parent, name, "_batchrun").exists()  # Every output folder of batchrun contains this.


def _is_ignored_file(name: str) -> bool:
    is_marker = name.startswith("_") and "." not in name
    return is_marker or name.startswith(".")


class FileRows(Reader):
    """Reads a folder's documents in the order of their paths.

    Readers locate a record by a `Place`, which is (line, offset). Here both are the file's number, from 1.
    """

    unit = "file"
    implied = ("id", "document_path")  # These fields are added for batchrun, and are not columns of the user's table.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._relative_paths = [
            path.relative_to(folder) for path in files_below(folder) if path.suffix.lower() in DOCUMENT_SUFFIXES
        ]

    def read_all(self) -> Iterator[Record]:
        numbers = range(1, len(self._relative_paths) + 1)
        return self.read_at((number, number) for number in numbers)

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        for place in places:
            _, number = place
            if number <= len(self._relative_paths):
                yield place, _record_of(self._relative_paths[number - 1])


def _record_of(relative_path: Path) -> Fields | RowError:
    path = relative_path.as_posix()
    # Python represents invalid bytes in a file name as lone surrogates, which do not survive this round trip.
    is_valid_utf8 = path == path.encode(errors="replace").decode()
    if not is_valid_utf8:
        return RowError(ErrorCode.UNREADABLE_LINE, None, f"the name {path!a} is not valid UTF-8; rename the file")
    return {"path": path, "name": relative_path.name, "id": path, "document_path": path}
