"""Reads a folder of documents as a table, with a row for each file."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, Place, Reader, Record

DOCUMENT_SUFFIXES = {
    ".txt",
    ".text",
    ".md",
    ".markdown",
    ".rst",
    ".pdf",
    ".png",
    ".jpg",
    ".jpeg",
    ".webp",
    ".tif",
    ".tiff",
}


def files_below(folder: Path) -> list[Path]:
    """Sorted, and without hidden files, markers like _SUCCESS, and batchrun's own results."""

    def fail(error: OSError) -> None:
        raise error

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [
            x for x in folders if x[0] != "." and x != "__MACOSX" and not Path(parent, x, "_batchrun").exists()
        ]
        found += (Path(parent, name) for name in names if name[0] != "." and not (name[0] == "_" and "." not in name))
    return sorted(found)


class FileRows(Reader):
    unit, implied = "file", ("id", "document_path")

    def __init__(self, folder: Path) -> None:
        self.folder, files = folder, [each.relative_to(folder) for each in files_below(folder)]
        self._files = [each for each in files if each.suffix.lower() in DOCUMENT_SUFFIXES]

    def read_all(self) -> Iterator[Record]:
        return self.read_at((number, number) for number in range(1, len(self._files) + 1))

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        return ((place, _row(self._files[place[1] - 1])) for place in places if place[1] <= len(self._files))


def _row(file: Path) -> Fields | RowError:
    if (path := file.as_posix()) != path.encode(errors="replace").decode():
        return RowError(ErrorCode.UNREADABLE_LINE, None, f"the name {path!a} is not valid UTF-8; rename the file")
    return {"path": path, "name": file.name, "id": path, "document_path": path}
